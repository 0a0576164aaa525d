"""An on-disk cache of pairwise judgments. It stores hashes and log-odds, and no text."""

import logging
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

from mchf_llm.errors import summarize_error
from mchf_llm.runs.fingerprints import compute_key

logger = logging.getLogger(__name__)

DIRECTORY_VARIABLE = "MCHF_CACHE"
# Increment this when a judge with the same identity would return different log-odds.
CACHE_VERSION = 1
LOCK_TIMEOUT_SECONDS = 60

_directory_override: ContextVar[str | None] = ContextVar("directory_override", default=None)


@contextmanager
def use_temporary_cache() -> Iterator[None]:
    """Give the judges that are loaded in this block an empty cache, which is deleted afterwards."""
    with TemporaryDirectory() as directory:
        token = _directory_override.set(directory)
        try:
            yield
        finally:
            _directory_override.reset(token)


class JudgmentCache:
    """One SQLite file per judge. `identity` is everything, except the texts, that determines its judgments."""

    def __init__(self, identity: object) -> None:
        directory = _directory_override.get() or os.environ.get(DIRECTORY_VARIABLE) or user_cache_path("mchf-llm")
        self.path = (
            Path(directory).expanduser() / f"judgements-{compute_key([CACHE_VERSION, identity]).hex()[:32]}.sqlite"
        )
        self._has_warned = False

    def load_judgments(self, keys: Iterable[bytes]) -> dict[bytes, float]:
        judgments: dict[bytes, float] = {}
        try:
            with self._open_database() as database:
                for key in keys:
                    judgments.update(database.execute("SELECT key, log_odds FROM judgements WHERE key = ?", [key]))
        except (OSError, sqlite3.Error) as error:
            self._warn_once(error)
        return judgments

    def store_judgments(self, judgments: Mapping[bytes, float]) -> None:
        try:
            with self._open_database() as database:
                database.executemany("INSERT OR IGNORE INTO judgements VALUES (?, ?)", judgments.items())
        except (OSError, sqlite3.Error) as error:
            self._warn_once(error)

    @contextmanager
    def _open_database(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.path, timeout=LOCK_TIMEOUT_SECONDS)) as database, database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS judgements (key BLOB PRIMARY KEY, log_odds REAL) WITHOUT ROWID"
            )
            yield database

    def _warn_once(self, error: Exception) -> None:
        """A broken cache only costs time, so it does not stop the run."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Judgments are not being cached in %s: %s", self.path, summarize_error(error))
