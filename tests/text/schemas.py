"""JSON schemas of many kinds. All are bounded, so that even a random model reaches an end."""


def text(most=6, **more):
    return {"type": "string", "maxLength": most, **more}


def number(low, high, kind="integer", **more):
    return {"type": kind, "minimum": low, "maximum": high, **more}


def listing(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


CAT = record(kind={"const": "cat"}, lives=number(1, 9))
DOG = record(kind={"const": "dog"}, good={"type": "boolean"})


def node(reference):
    return record(value=number(0, 9), next={"anyOf": [{"$ref": reference}, {"type": "null"}]})


SCHEMAS = [
    record(name=text(), age=number(0, 120)),
    record(("a", "b", "c"), a={"type": "boolean"}, b=number(-5, 5), c={"type": "null"}),
    record(("first",), first=text(3), colour={"enum": ["red", "grün", "青", 3, None]}),
    record(tags=listing(text(4, minLength=2), 1)),
    record(inner=record(deeper=record(flag={"type": "boolean"}))),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(pet={"oneOf": [CAT, DOG]}),
    record(head={"$ref": "#/$defs/node"}) | {"$defs": {"node": node("#/$defs/cat"), "cat": CAT}},
    record(step=number(0, 100, multipleOf=5), same={"$ref": "#/properties/step"}),
    record(**{"two words": text(2), 'a "quote"': {"const": "\\\n"}}),
    record(value={"type": ["string", "null"], "maxLength": 3}),
    {"type": "object", "additionalProperties": number(0, 9), "maxProperties": 0},
    {"type": "object", "properties": {}, "additionalProperties": False},
    {
        "type": "object",
        "allOf": [record(a=number(0, 9)), record(a=number(5, 20))],
        "maxProperties": 1,
    },
    listing(record(x=number(-9, 9), y=number(-9, 9)), 2),
    {"type": "array", "prefixItems": [text(2), number(0, 1), {"const": True}], "items": False},
    {"anyOf": [CAT, listing(DOG, 1, 2)]},
    {"type": "integer", "exclusiveMinimum": -100, "exclusiveMaximum": -90},
    {"type": "string", "format": "ipv4"},
]
