"""JSON Schemas from the types that requests are parsed into and replies are written from."""

from typing import Any, Final

from msgspec.json import schema_components

from headrace.service.protocol.sampling import SamplingParams

Schema = dict[str, Any]

_REFERENCE: Final = "#/components/schemas/{name}"


class Schemas:
    """Two types may share a name, so none is named until all are known. Until `finish`, every schema is blank."""

    def __init__(self) -> None:
        self._types: list[object] = []
        self._blanks: list[Schema] = []

    def of(self, shape: object) -> Schema:
        self._types.append(shape)
        self._blanks.append({})
        return self._blanks[-1]

    def finish(self) -> dict[str, Schema]:
        """Fill in the blanks, and return the components that they refer to."""
        sampling = self.of(SamplingParams | list[SamplingParams])
        schemas, components = schema_components(self._types, ref_template=_REFERENCE)
        for blank, schema in zip(self._blanks, schemas, strict=True):
            blank |= schema
        # The service parses these later, once it has laid them over the server's and the model's defaults.
        for field in components["SamplingParams"]["properties"].values():
            field.pop("default", None)
        if generate := components.get("GenerateRequest"):
            generate["properties"]["sampling_params"] = sampling
        return components
