"""Start a store, or replace all that it holds, in one commit."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from streamhash.errors import ConflictError
from streamhash.storage import log
from streamhash.storage.files import Files
from streamhash.storage.manifest import Manifest


def _rows_state(manifest: Manifest | None) -> tuple[str, int] | None:
    return (manifest.generation, manifest.changes) if manifest else None


class NewGeneration:
    """Make it before the work starts: it checks the target at once, and notes what it would replace."""

    def __init__(self, files: Files, overwrite: bool, for_data: bool = False) -> None:
        self.files, self._overwrite, self._for_data = files, overwrite, for_data
        self.replaced = log.check_target(files, overwrite, for_data)
        files.require_writable()

    @contextmanager
    def writing(self) -> Iterator[str]:
        log.lay_out(self.files)
        log.require_exclusive_create(self.files)
        with log.writing(self.files, log.latest(self.files)) as stamp:
            yield stamp

    def publish(self, manifest: Manifest) -> Manifest:
        def change(base: Manifest | None) -> Manifest:
            if _rows_state(base) != _rows_state(self.replaced):
                log.check_target(self.files, self._overwrite, self._for_data)
                raise ConflictError(
                    f"Rows were added to or deleted from {self.files.location} while it was being replaced, so "
                    "it is left as it is. Run the job again, on data that includes those changes."
                )
            return replace(manifest, generation=uuid.uuid4().hex, changes=0, fence=0)

        _, new = log.commit(self.files, self.replaced, change)
        assert new
        return new
