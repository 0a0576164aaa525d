"""The Label Studio labeling config of exported pairs, and the conversion of its exports to one row per annotation."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mchf_llm.data.cells import Row
from mchf_llm.data.exported_pairs import is_exported_pair
from mchf_llm.errors import InputError

# `Choices` has a tie, which the `Pairwise` tag lacks. An `alias` replaces the displayed value in the results.
LABELING_CONFIG = """\
<View>
  <Text name="prompt" value="$prompt"/>
  <View style="display: grid; grid-template-columns: 1fr 1fr; column-gap: 2em; margin: 1em 0">
    <Text name="response_a" value="$response_a"/>
    <Text name="response_b" value="$response_b"/>
  </View>
  <Header value="Which response is better?"/>
  <Choices name="winner" toName="prompt" choice="single-radio" showInline="true" required="true">
    <Choice value="A" alias="a" hotkey="1"/>
    <Choice value="B" alias="b" hotkey="2"/>
    <Choice value="Tie" alias="tie" hotkey="3"/>
  </Choices>
</View>
"""


def expand_tasks(rows: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Flatten the tasks of exported pairs as the JSON-MIN export does. Other rows pass through."""
    for location, row in rows:
        if not isinstance(row, dict):
            yield location, row
        elif isinstance(row.get("data"), dict) and is_exported_pair(row["data"]):
            yield from ((location, flat_row) for flat_row in _flatten_task(location, row))
        elif "annotation_id" in row and is_exported_pair(row):
            # A task without an annotation has no `winner` key.
            yield location, {"winner": None, **row}
        else:
            yield location, row


def _flatten_task(location: str, task: Row) -> list[Row]:
    try:
        annotations = [each for each in task.get("annotations") or () if not each.get("was_cancelled")]
        return [{"winner": None, **task["data"], **_read_annotation(each)} for each in annotations or [{}]]
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(
            f"{location}: 'annotations' is {task['annotations']!r:.60}; it must have the format of Label Studio's "
            "JSON export"
        ) from error


def _read_annotation(annotation: Row) -> Row:
    """Return the annotator, and the selection of each `Choices` tag under its name."""
    user = annotation.get("completed_by")
    fields = {"annotator": user.get("id") or user.get("email") if isinstance(user, Mapping) else user}
    for result in annotation.get("result") or ():
        if choices := (result.get("value") or {}).get("choices"):
            fields[result["from_name"]] = choices[0] if len(choices) == 1 else choices
    return fields
