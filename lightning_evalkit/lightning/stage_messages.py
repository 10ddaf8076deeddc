"""The warnings and notices of one stage. The first rank gives them, and each warning once a run."""

from lightning.pytorch.utilities import rank_zero_info

from lightning_evalkit.lightning.loaders import UNNAMED_LOADER
from lightning_evalkit.messages import warn


class StageMessages:
    """`key_root` names the stage, as in `val` or `<prefix>/val`."""

    def __init__(self, key_root: str, is_first_rank: bool) -> None:
        self._key_root = key_root
        self._is_first_rank = is_first_rank
        # As (loader name, topic).
        self._given: set[tuple[str, str]] = set()
        self._pending_warnings: list[str] = []

    def with_place(self, loader_name: str, text: str) -> str:
        """`text`, after the stage and the loader that it is about."""
        if loader_name == UNNAMED_LOADER:
            return f"EvalCallback, {self._key_root}: {text}"
        return f"EvalCallback, {self._key_root} loader {loader_name!r}: {text}"

    def inform(self, loader_name: str, text: str) -> None:
        if text:
            rank_zero_info(self.with_place(loader_name, text))

    def warn_once(self, loader_name: str, topic: str, text: str) -> None:
        """Queue a warning for `emit_warnings`."""
        if self._is_first_rank and (loader_name, topic) not in self._given:
            self._given.add((loader_name, topic))
            self._pending_warnings.append(self.with_place(loader_name, text))

    def emit_warnings(self) -> None:
        """Never call this before one of the pass's collectives: a warning turned into an error stops one rank alone."""
        texts = self._pending_warnings
        self._pending_warnings = []
        for text in texts:
            warn(text)
