"""A small model that expands without bounds is refused before the work is done."""

import pytest
from onnx_text import floats, parse

import tensorsmith as ts
from tensorsmith.common import errors
from tensorsmith.frontends import import_model
from tensorsmith.frontends.onnx.walker import Walker

MAIN = "g (float[2] x, bool c, int64 n) => (y)"
MANY_CONDITIONS = f"g (float[2] x, {', '.join(f'bool c{at}' for at in range(22))}) => (y)"
HEADER = '<domain: "local", opset_import: ["": 19, "local": 1]>'
TWICE = "z = local.f{0} (x, c)  y = local.f{0} (z, c)"
BOTH_SIDES = """y = If (c) <then_branch = a () => (p) {{ p = local.f{0} (x, c) }},
                            else_branch = b () => (q) {{ q = local.f{0} (x, c) }}>"""
BY_ATTRIBUTE = """y = local.f{0} <side = a () => (p) {{
    p = If (c) <then_branch: graph = @side, else_branch: graph = @side> }}> (x, c)"""


def chain(body, count, last="y = Neg (x)", call="y = local.f{0} (x, c)"):
    bodies = [last, *map(body.format, range(count))]
    functions = (f"{HEADER} f{at} <side> (x, c) => (y) {{ {x} }}" for at, x in enumerate(bodies))
    return f"{MAIN} {{ {call.format(count)} }} {' '.join(functions)}"


def nested(template, count, core):
    for at in range(count):
        core = template.format(core, at=at, outer=at + 1)
    return core


UNROLLED = nested(
    """r{outer} = Loop (trips, "", s{outer}) <body = b (i{at}, go{at}, s{at}) => (go{at}, r{at}) {{
        {} }}>""",
    2,
    "r0 = Identity (s0)",
)
GROWING = nested(
    """r{outer} = Loop (n, "", x) <body = b (i{at}, go{at}, v{at}) => (go{at}, w{at}) {{
        {}  w{at} = Concat <axis = 0> (v{at}, r{at}) }}>""",
    22,
    "r0 = Neg (x)",
)
HALF_FAILING = nested(
    """r{outer} = If (c{at}) <then_branch = a () => (r{at}) {{ {} }},
        else_branch = b () => (e{at}) {{ e{at} = Concat <axis = 5> (x, x) }}>""",
    22,
    "r0 = Neg (x)",
)
APART = " ".join(
    f"""r{at} = If (c{at}) <then_branch = a () => (x) {{}},
        else_branch = b () => (s{at}) {{ s{at} = ReduceSum <keepdims = 0> (x) }}>"""
    for at in range(22)
)
MODELS = {
    "calls": chain(TWICE, 22),
    "calls in a loop": chain(
        TWICE,
        22,
        call='y = Loop (n, "", x) <body = b (i, go, v) => (go, w) {{ w = local.f{0} (v, c) }}>',
    ),
    "calls in branches": chain(BOTH_SIDES, 22),
    "graph attributes": chain(
        BY_ATTRIBUTE, 22, call="y = local.f{0} <side = a () => (p) {{ p = Neg (x) }}> (x, c)"
    ),
    "unrolled loops": f"""{MAIN} <int64 trips = {{1024}}, int64 zero = {{0}}> {{
        s2 = SequenceConstruct (x)  {UNROLLED}  y = SequenceAt (r2, zero) }}""",
    "loops whose sizes change": f"{MAIN} {{ {GROWING}  y = Neg (r22) }}",
    "branches that fail": f"{MANY_CONDITIONS} {{ {HALF_FAILING}  y = Neg (r22) }}",
    "branches that stay apart": f"""{MANY_CONDITIONS} {{
        {APART}  y = Sum ({", ".join(f"r{at}" for at in range(22))}) }}""",
}


@pytest.mark.parametrize("kind", MODELS)
def test_an_explosion_is_foreseen(kind, monkeypatch):
    steps, step = iter(range(500)), Walker._step

    def counted(walker):
        assert next(steps, None) is not None, "it takes too many steps"
        step(walker)

    monkeypatch.setattr(Walker, "_step", counted)
    with pytest.raises(errors.UnsupportedError, match="expands to over 1,000,000 nodes"):
        import_model(parse(MODELS[kind]))


def test_a_few_such_functions_compile():
    model = parse(chain(TWICE, 4, last="k = Constant <value_float = 1.0> ()  y = Add (x, k)"))
    module = ts.compile(model, constants={"c": True, "n": 0})
    assert module(floats(2)).tolist() == [16, 17]
