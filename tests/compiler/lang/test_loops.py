import numpy as np
import pytest
from support import normal

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.compiler.lang.evaluate import evaluate


def build(inputs, outputs):
    return ts.build(te.create_schedule(outputs), [*inputs, *outputs])["main"]


def test_insertion_sort_of_rows_in_parallel():
    rows, n = te.var("rows"), te.var("n")
    x = te.placeholder((rows, n), name="x")
    b = te.Loops("sort")
    out = b.output(x.shape)
    with b.range(rows, kind="parallel") as r, b.range(n) as i:
        out[r, i] = x[r, i]
        j = b.scalar(i)
        with b.while_(lambda: te.all(j.value > 0, out[r, j.value - 1] > out[r, j.value])):
            at = j.value
            out[r, at], out[r, at - 1] = out[r, at - 1], out[r, at]
            j.value -= 1
    sort = build([x], [b.finish()])
    for shape in [(5, 17), (0, 3), (2, 0), (1, 1)]:
        data, result = normal(*shape), np.empty(shape, "float32")
        sort(data, result)
        np.testing.assert_array_equal(result, np.sort(data))


def test_several_outputs_branches_and_checks():
    n = te.var("n")
    index = te.placeholder((n,), "int32", "index")
    b = te.Loops("histogram")
    bins, skipped = b.output(4, "int32", "bins"), b.output((), "int64")
    bins.fill(0)
    skipped[()] = 0
    with b.range(n) as i:
        b.check(index[i] != -9, "element {} is reserved", i)
        with b.if_(index[i] >= 0):
            bins[index[i]] += 1
        with b.else_():
            skipped[()] += 1
    histogram = build([index], b.finish())
    counts, negative = np.empty(4, "int32"), np.empty((), "int64")
    histogram(np.array([3, -1, 3, 0], "int32"), counts, negative)
    assert (counts.tolist(), negative) == ([1, 0, 0, 2], 1)
    with pytest.raises(IndexError, match="index 4 is out of range for axis 0 of bins"):
        histogram(np.array([4], "int32"), counts, negative)
    with pytest.raises(ValueError, match="element 1 is reserved"):
        histogram(np.array([0, -9], "int32"), counts, negative)


def test_loops_between_computes_with_scratch_sized_by_data():
    x, count = te.placeholder((19,), name="x"), te.placeholder((), "int64", "count")
    doubled = te.compute(x.shape, lambda i: x[i] * 2)
    b = te.Loops("reverse_prefix")
    out, kept = b.output(x.shape), b.scratch(count[()])
    with b.range(19, kind="vectorized") as i:
        out[i] = doubled[i]
    with b.range(count[()]) as i:
        kept[i] = out[i]
    with b.range(1, count[()] + 1) as i:
        out[i - 1] = kept[count[()] - i]
    reversed_prefix = b.finish()
    run = build([x, count], [te.compute(x.shape, lambda i: reversed_prefix[i] + 1)])
    data, result = normal(19), np.empty(19, "float32")
    run(data, np.array(5), result)
    np.testing.assert_array_equal(result, np.r_[data[4::-1], data[5:]] * 2 + 1)
    with pytest.raises(ValueError, match="negative size -1"):
        run(data, np.array(-1), result)
    with pytest.raises(IndexError, match="index 19 is out of range"):
        run(data, np.array(20), result)


def test_mistakes_are_refused_where_they_are_written():
    b = te.Loops("wrong")
    out, total = b.output(4), b.scalar(0.0, name="total")
    with pytest.raises(ts.Error, match="write the same elements of total"):  # noqa: SIM117
        with b.range(4, kind="parallel"):
            total.value += 1
    with b.range(4) as i:
        out[i] = 0
    with pytest.raises(ts.Error, match="used after the loop"):
        out[i] = 1
    with pytest.raises(ts.Error, match="straight after an if_"), b.else_():
        pass
    with pytest.raises(ts.Error, match="needs a function"), b.while_(total.value < 1):
        pass
    b.finish()
    with pytest.raises(ts.Error, match="already finished"):
        out[0] = 1


def test_a_read_keeps_its_value_and_fails_only_where_it_is_used():
    x, at = te.placeholder((4,), "int32"), te.placeholder((), "int64")
    b = te.Loops("rotate")
    out = b.output(4, "int32")
    with b.range(4, kind="unrolled") as i:
        out[i] = x[i]
    first, chosen = out[0], out[at[()]]
    with b.range(3) as i:
        out[i] = out[i + 1]
    out[3] = first + te.if_then_else(at[()] < 4, chosen, 0)
    y = b.finish()
    compiled = build([x, at], [y])

    def evaluated(data, position):
        return evaluate([y], {x: data, at: position})[0]

    data = np.array([10, 20, 30, 40], "int32")
    for run in (compiled, evaluated):
        assert run(data, np.array(2)).tolist() == [20, 30, 40, 40]
        assert run(data, np.array(2**40)).tolist() == [20, 30, 40, 10]
        with pytest.raises(IndexError, match="index -1 is out of range"):
            run(data, np.array(-1))
