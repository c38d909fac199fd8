"""The base class of lists that have group labels."""

from dataclasses import dataclass, field

from torch import Tensor

from ..core.labels import Labels


@dataclass(eq=False, kw_only=True)
class Grouped:
    """A list with groups. `groups` and `group_names` are those of the first of its `attributes`."""

    attributes: dict[str, Labels] = field(default_factory=dict)

    @property
    def groups(self) -> Tensor | None:
        return next((labels.codes for labels in self.attributes.values()), None)

    @property
    def group_names(self) -> list[str]:
        return next((labels.names for labels in self.attributes.values()), [])
