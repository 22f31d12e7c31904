"""Forests and boosted trees against ONNX Runtime, and the time to compile them.

python benchmarks/classical.py [THREADS]
"""

import itertools
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from timing import Worker, median_seconds, print_table, serve, speed_up

FEATURES, ROUNDS = 30, 3
_calls: dict[tuple[str, str], Any] = {}


def samples(count: int, seed: int) -> Any:
    return np.random.default_rng(seed).standard_normal((count, FEATURES), np.float32)


def models() -> Iterator[tuple[str, Any]]:
    import onnxmltools
    from lightgbm import LGBMClassifier
    from onnxmltools.convert.common.data_types import FloatTensorType
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
    from xgboost import XGBClassifier, XGBRegressor

    x = samples(3000, 0)
    y = x[:, :10].sum(1) + 2 * x[:, 10] * x[:, 11] + samples(3000, 1)[:, 0]
    types = {"initial_types": [("X", FloatTensorType([None, FEATURES]))]}
    forest = RandomForestClassifier(200, random_state=0).fit(x, np.digitize(y, [-2, 2]))
    yield "random forest, 3 classes", to_onnx(forest, x[:1], options={"zipmap": False})
    forest = RandomForestRegressor(200, max_depth=8, max_features=0.2, random_state=0).fit(x, y)
    yield "random forest of depth 8", to_onnx(forest, x[:1])
    boosted = XGBClassifier(n_estimators=200).fit(x, y > 0)
    yield "XGBoost", onnxmltools.convert_xgboost(boosted, **types)
    boosted = XGBRegressor(n_estimators=200, max_depth=3).fit(x, y)
    yield "XGBoost of depth 3", onnxmltools.convert_xgboost(boosted, **types)
    boosted = LGBMClassifier(n_estimators=200, verbose=-1).fit(x, (y > 0).astype(int))
    yield "LightGBM", onnxmltools.convert_lightgbm(boosted, zipmap=False, **types)
    boosted = XGBRegressor(n_estimators=2000, learning_rate=0.01).fit(x, y)
    yield "XGBoost, 2,000 trees", onnxmltools.convert_xgboost(boosted, **types)


def answer(engine: str, path: str, rows: int, threads: int) -> float:
    if (engine, path) not in _calls:
        _calls.clear()
        if engine == "ours":
            import tensorsmith as ts

            _calls[engine, path] = ts.load_module(path + ".so", threads=threads)
        else:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            session = onnxruntime.InferenceSession(path, options)
            _calls[engine, path] = lambda x: session.run(None, {"X": x})
    call, x = _calls[engine, path], samples(rows, 2)
    return median_seconds(lambda: call(x), 0.15)


def measure(threads: int, paths: dict[str, Path]) -> Iterator[list[str]]:
    import tensorsmith as ts

    with Worker(__file__, threads) as ours, Worker(__file__, threads) as theirs:
        for name, path in paths.items():
            start = time.perf_counter()
            ts.compile(path).export_library(f"{path}.so")
            cells = [name, f"{time.perf_counter() - start:.1f} s"]
            for rows in (1000, 1):
                a, b = times = [], []
                engines = zip((ours, theirs), ("ours", "onnxruntime"), times, strict=True)
                for _, (worker, engine, found) in itertools.product(range(ROUNDS), engines):
                    found.append(
                        worker.ask(engine=engine, path=str(path), rows=rows, threads=threads)
                    )
                cells += [f"{np.median(a) * 1e6:,.1f} µs", f"{speed_up(a, b):.2f}x"]
            yield cells


def main(threads: str = "1") -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = {}
        for at, (name, model) in enumerate(models()):
            paths[name] = Path(folder, f"{at}.onnx")
            paths[name].write_bytes(model.SerializeToString())
        header = ["Model", "Compiling", "1,000 rows", "Speed-up", "One row", "Speed-up"]
        print_table(header, measure(int(threads), paths))


if __name__ == "__main__":
    serve(answer) if sys.argv[1:] == ["--worker"] else main(*sys.argv[1:])
