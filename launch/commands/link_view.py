"""An example's links to entities, as `inspect` shows them."""

from typing import NamedTuple

from pipeline.samplers.example import Example
from pipeline.shards.entity_table import EntityTable

LINK_LEGEND = "linked{entity} {-removed} {replaced→shown}"


class Link(NamedTuple):
    position: int
    entity: str
    input: str | None

    def __str__(self) -> str:
        if self.input is None:
            return f"{{-{self.entity}}}"
        return f"{{{self.entity}}}" if self.input == self.entity else f"{{{self.entity}→{self.input}}}"


def links_of(example: Example, table: EntityTable) -> list[Link]:
    extras = {name: values[1:].tolist() for name, values in example.extras.items()}  # [CLS] has the first row.
    shown = {position: table.id_of(entity) for position, entity in extras["entity_inputs"]}
    links = zip(extras["link_positions"], extras["link_target"], strict=True)
    return [Link(position, table.id_of(entity), shown.get(position)) for position, entity in links]
