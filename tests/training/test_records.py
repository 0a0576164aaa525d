"""Rollout records are immutable, and keep their stage in the shards of format 1."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

from mchf_llm.runs.pool import JudgedGroup, Judgment, Pool, PoolRow, SampledGroup, ScoredGroup
from mchf_llm.training.shards import Shards, write_pool

STORED = Path(__file__).parents[1] / "stored/format-1"

SAMPLED = SampledGroup(7, [{"role": "user", "content": "a"}], [1], [[2, 0], [3, 3]], ["b", "cc"], [True, False])
SCORED = SAMPLED.with_log_probs(proposal=[-1.0, -2.0], reference=[-3.0, -4.0], policy=[-5.0, -6.0])
JUDGED = SCORED.with_judgment(Judgment(np.array([[0.0, 1.0], [-1.0, 0.0]]), 0.0))
ROW = JUDGED.with_target(target=[0.0, 1.0], weights=[0.25, 0.75], moves=[0.0, 1.0], ess=1.6)


@pytest.mark.parametrize(
    ("record", "later_field"), [(SAMPLED, "log_policy"), (SCORED, "utility"), (JUDGED, "weights"), (ROW, "unknown")]
)
def test_record_is_immutable_and_lacks_the_fields_of_later_stages(record, later_field):
    assert not hasattr(record, later_field)
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.completions = []


def test_shard_preserves_the_stage_of_each_group(tmp_path):
    shards = Shards(tmp_path)
    shards.write_groups(0, [ROW, SCORED])
    shards.write_groups(2, [JUDGED])
    assert shards.list_unjudged_numbers() == [0]
    judged, scored = shards.read_groups(0)
    assert (type(judged), type(scored)) == (JudgedGroup, ScoredGroup)
    assert scored == dataclasses.replace(SCORED, reference_completions=[])
    np.testing.assert_array_equal(judged.utility, JUDGED.utility)


def test_pool_returns_the_rows_that_were_written(tmp_path, monkeypatch):
    write_pool(tmp_path, [[ROW], [ROW]])
    pool = Pool.read(tmp_path)
    assert len(pool) == 2
    np.testing.assert_equal(vars(pool[1]), vars(ROW))
    assert pool.without_utility()[1].weights == ROW.weights
    np.testing.assert_equal([vars(row) for row in pool.decode_if_small()], [vars(ROW)] * 2)
    monkeypatch.setattr("mchf_llm.runs.pool.MAX_DECODED_BYTES", 0)
    assert pool.decode_if_small() is pool


def test_utilities_of_a_large_pool_stay_on_disk(tmp_path, monkeypatch):
    rows = [dataclasses.replace(ROW, utility=ROW.utility * scale) for scale in range(5)]
    write_pool(tmp_path / "unfinished", [rows[:2], rows[2:]])
    monkeypatch.setattr("mchf_llm.runs.pool.MAX_LOADED_UTILITY_BYTES", 4 * ROW.utility.nbytes)
    pool = Pool.read(tmp_path / "unfinished")
    (tmp_path / "unfinished").rename(tmp_path / "finished")
    assert "utility" not in pool.table.schema.names
    np.testing.assert_equal(
        [vars(pool.decode_if_small()[index]) for index in (4, 0, 2)], [vars(rows[i]) for i in (4, 0, 2)]
    )
    assert pool.without_utility()[3].weights == ROW.weights


def test_format_1_shard_loads_as_the_judged_groups_of_its_pool(tmp_path):
    step_directory = shutil.copytree(STORED / "interrupted/step-2.unfinished", tmp_path / "step")
    groups, pool = Shards(step_directory).read_judged_groups(0), Pool.read(step_directory)
    assert len(groups) == len(pool)
    for index, group in enumerate(groups):
        assert isinstance(pool[index], PoolRow)
        np.testing.assert_equal(vars(group), {name: getattr(pool[index], name) for name in vars(group)})
