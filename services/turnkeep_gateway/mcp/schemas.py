"""Describes the tools to MCP clients."""

from typing import Any, override

from mcp import types
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from turnkeep_gateway.mcp.tools import Tool


class _CompactSchemaGenerator(GenerateJsonSchema):
    """Omits titles, which cost tokens, and `anyOf` with null, which some providers reject in a tool's schema."""

    @override
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    @override
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        return {name: value for name, value in super().model_schema(schema).items() if name != "title"}

    @override
    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    @override
    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        return {name: value for name, value in super().default_schema(schema).items() if value is not None}


def describe_tool(name: str, tool: Tool) -> types.Tool:
    return types.Tool(
        name=name,
        title=name.replace("_", " ").capitalize(),
        description=tool.description,
        input_schema=_build_schema(tool.arguments_type),
        output_schema=_build_schema(tool.result_type),
        annotations=types.ToolAnnotations(
            read_only_hint=tool.effect == "read",
            destructive_hint=tool.effect in ("replace", "erase"),
            idempotent_hint=tool.effect != "add",
            open_world_hint=False,
        ),
    )


def _build_schema(model: type[BaseModel]) -> dict[str, Any]:
    return model.model_json_schema(schema_generator=_CompactSchemaGenerator)
