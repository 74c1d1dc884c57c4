"""Turns pydantic's JSON Schema into the structural form that the API server takes."""

import json

from rlhfuse.cluster.kubectl import Object
from rlhfuse.spec.section import Section
from rlhfuse_operator.crd.rules import RULES, rule

OPEN = "x-kubernetes-preserve-unknown-fields"
VALIDATIONS = "x-kubernetes-validations"
# As pydantic leaves them after a validator.
_BOUNDS = {"le": "maximum", "lt": "exclusiveMaximum", "ge": "minimum", "gt": "exclusiveMinimum"}
_LARGEST_EXACT = 2**53  # the API server holds a schema's bounds as floats


def schema_of(section: type[Section], *, with_defaults: bool = True) -> Object:
    document = section.model_json_schema()
    return _Converter(document.pop("$defs"), with_defaults).convert(document)


class _Converter:
    def __init__(self, definitions: dict[str, Object], with_defaults: bool) -> None:
        self._definitions, self._with_defaults = definitions, with_defaults

    def convert(self, source: Object) -> Object:
        node = dict(source)
        if "anyOf" in node:  # X | None
            (present,) = (choice for choice in node.pop("anyOf") if choice.get("type") != "null")
            # Elsewhere the API server drops a null, which comes to the same.
            return self.convert(present | node | ({"nullable": True} if node.get("default") is not None else {}))
        if "$ref" in node:
            definition = self._definitions[node.pop("$ref").rpartition("/")[2]]
            node = definition | node | {"title": definition["title"]}
        if "discriminator" in node:
            tag = node.pop("discriminator")["propertyName"]
            node.pop("title", None)
            return _merge_variants([self.convert(variant) for variant in node.pop("oneOf")], tag) | node
        if (title := node.pop("title", None)) in RULES and "properties" in node:
            node[VALIDATIONS] = RULES[title]
        self._convert_inside(node)
        self._convert_keywords(node)
        return node

    def _convert_inside(self, node: Object) -> None:
        if "properties" in node:
            node["properties"] = {name: self.convert(field) for name, field in node["properties"].items()}
        if "items" in node:
            node["items"] = self.convert(node["items"])
        others = node.pop("additionalProperties", False)
        if others is True:
            node[OPEN] = True
        elif others:
            node["additionalProperties"] = self.convert(others)

    def _convert_keywords(self, node: Object) -> None:
        if "const" in node:
            node["enum"] = [node.pop("const")]
        for constraint, keyword in _BOUNDS.items():
            if constraint in node:
                node[keyword] = node.pop(constraint)
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if exclusive in node:
                node[bound], node[exclusive] = node[exclusive], True
        if node.get("maximum", 0) > _LARGEST_EXACT:
            del node["maximum"]
        default = node.pop("default", None)
        if default is not None and self._with_defaults:
            node["default"] = {} if isinstance(default, dict) else default


def _merge_variants(variants: list[Object], tag: str) -> Object:
    """A CRD has no tagged unions: one object takes every variant's fields, and rules keep each to its own."""
    by_tag = {variant["properties"][tag]["enum"][0]: variant for variant in variants}
    properties, rules = {}, []
    for name in dict.fromkeys(name for variant in variants for name in variant["properties"]):
        fields = {
            kind: variant["properties"][name] for kind, variant in by_tag.items() if name in variant["properties"]
        }
        properties[name] = _merge_field(fields, is_common=len(fields) == len(variants))
        is_given = "has(self.__function__)" if name == "function" else f"has(self.{name})"  # a keyword of CEL
        if len(fields) < len(variants):
            allowed = f"!{is_given} || self.{tag} in {list(fields)}"
            rules.append(rule(name, allowed, f"is only for {tag}: {', '.join(fields)}"))
        if name != tag and (needing := [kind for kind in fields if name in by_tag[kind]["required"]]):
            rules.append(rule(name, f"{is_given} || !(self.{tag} in {needing})", "is required"))
    properties[tag]["enum"] = list(by_tag)
    for kind, variant in by_tag.items():
        rules += [
            each | {"rule": f"self.{tag} != '{kind}' || ({each['rule']})"} for each in variant.get(VALIDATIONS, [])
        ]
    return {"type": "object", "required": [tag], "properties": properties, VALIDATIONS: rules}


def _merge_field(fields: dict[str, Object], is_common: bool) -> Object:
    merged = dict(next(iter(fields.values())))
    defaults = {kind: field.get("default") for kind, field in fields.items()}
    texts = {kind: field["description"] for kind, field in fields.items()}
    if not is_common or len(set(defaults.values())) > 1:
        merged.pop("default", None)
        texts = {
            kind: text if defaults[kind] is None else f"{text} Default: {json.dumps(defaults[kind])}."
            for kind, text in texts.items()
        }
    elif len(set(texts.values())) == 1:
        return merged
    kinds_by_text = {text: [kind for kind in texts if texts[kind] == text] for text in texts.values()}
    return merged | {"description": "\n".join(f"{', '.join(kinds)}: {text}" for text, kinds in kinds_by_text.items())}
