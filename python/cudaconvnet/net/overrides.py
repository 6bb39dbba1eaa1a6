"""--set=LAYER.KEY=VALUE, which wins over both cfg files."""

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cudaconvnet.net.cfg import Entry
from cudaconvnet.net.drafts import Draft
from cudaconvnet.net.layers import keys_of
from cudaconvnet.net.layers.keys import File, suggestion
from cudaconvnet.net.strays import verdict
from cudaconvnet.support.errors import ConvnetError


@dataclass(frozen=True)
class Override:
    """One --set=LAYER.KEY=VALUE. The layer may be a pattern, standing for all matches that have the key."""

    layer: str
    entry: Entry

    @classmethod
    def parse(cls, text: str) -> "Override":
        target, equals, value = text.partition("=")
        layer, _, key = target.strip().rpartition(".")
        if not (equals and layer and key):
            raise ConvnetError(f"--set={text}: expected LAYER.KEY=VALUE, such as conv1.epsW=0.01")
        return cls(layer, Entry(key, value.strip(), f"--set={text}"))

    def apply(self, drafts: Iterable[Draft], file: File) -> bool:
        """Says whether any layer has the key in that file."""
        found = False
        for draft in self._matching(drafts):
            for key in draft.keys(file):
                if key.name.lower() == self.entry.key.lower():
                    draft.entries[key.name], found = self.entry, True
        return found

    def _matching(self, drafts: Iterable[Draft]) -> list[Draft]:
        return [draft for draft in drafts if self.matches(draft.name)]

    def matches(self, name: str) -> bool:
        return name == self.layer or fnmatch.fnmatchcase(name, self.layer)

    def refusal(self, drafts: Sequence[Draft]) -> ConvnetError:
        matching = self._matching(drafts)
        if not matching and any(draft.name.startswith(f"{self.layer}.") for draft in drafts):
            why = (
                f"{self.layer!r} is a use of a block, whose own arguments only a new net can set; "
                f"'{self.layer}.*.{self.entry.key}' means the layers in it"
            )
        elif not matching:
            why = f"there is no layer {self.layer!r}{suggestion(self.layer, (d.name for d in drafts))}"
        elif any(
            key.name.lower() == self.entry.key.lower() for d in matching for key in d.keys(File.DEFINITION)
        ):
            why = f"{self.entry.key} is part of the net's definition, which is fixed once the net exists"
        else:
            why = verdict(max(matching, key=lambda d: len(keys_of(d.cls))), self.entry, File.PARAMETERS).why
        return ConvnetError(f"{self.entry.place}: {why}")
