"""Models from scikit-learn, XGBoost and LightGBM, as their converters write them."""
# ruff: noqa: E402

import json

import numpy as np
import onnxruntime
import pytest
from onnx_text import assert_same
from support import assert_close, normal
from typer.testing import CliRunner

import tensorsmith as ts
from tensorsmith.cli.main import app

pytest.importorskip("skl2onnx")
onnxmltools = pytest.importorskip("onnxmltools")
lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")

from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, preprocessing, svm
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.multioutput import MultiOutputClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

pytestmark = pytest.mark.filterwarnings("ignore")


def table(rows, holes=False):
    """Its last column is a category."""
    x = normal(rows, 5)
    x[:, 4] = np.arange(rows) % 6
    return np.where(holes & (normal(rows, 5, seed=1) > 1.3), np.nan, x)


X = table(200)
AMOUNT = 2 * X[:, 0] + X[:, 1] * X[:, 2] + X[:, 4] % 2
BINARY, THREE = (AMOUNT > 0.5).astype(int), np.digitize(AMOUNT, [-0.5, 1.5])
NAMES = np.array(["low", "middle", "high"])[THREE]
FEW = {"n_estimators": 11, "random_state": 0}
QUIET = {**FEW, "n_jobs": 1, "verbose": -1, "min_data_per_group": 5}


def converted(model, target, holes=False, **fitting):
    model.fit(table(len(X), holes), target, **fitting)
    convert = getattr(onnxmltools, f"convert_{type(model).__module__.partition('.')[0]}")
    if convert is onnxmltools.convert_sklearn:
        return to_onnx(model, X[:1])
    return convert(model, initial_types=[("X", FloatTensorType([None, 5]))])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


COLUMNS = make_column_transformer(
    (make_pipeline(SimpleImputer(), preprocessing.StandardScaler()), [0, 1, 2]),
    (preprocessing.OneHotEncoder(handle_unknown="ignore"), [4]),
)
CASES = {
    "forest": (ensemble.RandomForestClassifier(**FEW), NAMES, False),
    "xgboost": (xgboost.XGBClassifier(n_jobs=1, **FEW), 0 + THREE, True),
    "lightgbm": (lightgbm.LGBMClassifier(**QUIET), BINARY, True),
    "logistic": (make_pipeline(SimpleImputer(), linear_model.LogisticRegression()), THREE, True),
    "svc": (svm.SVC(probability=True, random_state=0), 3 * THREE + 1, False),
    "binary forest": slow(ensemble.ExtraTreesClassifier(20, random_state=0), BINARY, False),
    "two targets": slow(ensemble.RandomForestRegressor(**FEW), X[:, :2], True),
    "many trees": slow(xgboost.XGBRegressor(n_estimators=400, n_jobs=1, eta=0.01), AMOUNT, True),
    "boosting": slow(ensemble.GradientBoostingClassifier(**FEW), BINARY, False),
    "binary svc": slow(svm.SVC(kernel="poly"), BINARY, False),
    "svr": slow(svm.SVR(kernel="sigmoid", gamma=0.01), AMOUNT, False),
    "one class": slow(svm.OneClassSVM(), None, False),
    "columns": slow(make_pipeline(COLUMNS, linear_model.Ridge()), AMOUNT, False),
    "table of names": slow(GaussianNB(), NAMES, False),
}


@pytest.mark.parametrize(("model", "target", "holes"), CASES.values(), ids=CASES)
def test_models_agree_with_onnx_runtime(model, target, holes):
    is_lightgbm = isinstance(model, lightgbm.LGBMModel)
    proto = converted(model, target, holes, **{"categorical_feature": [4]} if is_lightgbm else {})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    module, x = ts.compile(proto), table(301, holes or model is CASES["columns"].values[0])
    for rows in (x, x[:1]):
        found = zip(module["main"].outputs, session.run(None, {"X": rows}), strict=True)
        assert_same(list(module.run({"X": rows}).values()), [as_numbers(*pair) for pair in found])
    assert all(not len(result) for result in module.run({"X": x[:0]}).values())


def as_numbers(output, result):
    if isinstance(result, list):
        return np.array([[row[label] for label in output.labels] for row in result], np.float32)
    return np.vectorize(output.labels.index)(result) if result.dtype == object else result


def test_the_commands_take_named_classes(tmp_path):
    model = ensemble.RandomForestClassifier(**FEW)
    file, library = tmp_path / "forest.onnx", tmp_path / "forest.so"
    file.write_bytes(converted(model, NAMES).SerializeToString())

    def command(*words):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    command("compile", file, "-o", library)
    assert "ok: agrees with ONNX Runtime" in command("check", file)
    assert "labels   high, low, middle" in command("inspect", library)
    [function] = json.loads(command("inspect", library, "--json"))["functions"]
    assert [output["labels"] for output in function["outputs"]] == [list(model.classes_)] * 2
    np.testing.assert_array_equal(model.classes_[ts.load_module(library)(X)[0]], model.predict(X))


@pytest.mark.slow
def test_trees_for_each_of_two_classes_agree_with_xgboost():
    model = xgboost.XGBClassifier(objective="multi:softprob", num_class=2, n_jobs=1, **FEW)
    classes, probabilities = ts.compile(converted(model, BINARY))(X)
    assert_close(probabilities, model.predict_proba(X))
    np.testing.assert_array_equal(classes, model.predict_proba(X).argmax(1))


@pytest.mark.slow
def test_a_list_of_probabilities_becomes_several_outputs():
    model = MultiOutputClassifier(linear_model.LogisticRegression())
    results = ts.compile(converted(model, np.stack([BINARY, THREE], 1))).run({"X": X})
    for at, expected in enumerate(model.predict_proba(X)):
        assert_close(results[f"probabilities_{at}"], expected)


def test_text_is_refused_by_name():
    words = np.array(["a red fox", "a blue fox"])
    model = make_pipeline(TfidfVectorizer(), linear_model.Ridge()).fit(words, [0, 1])
    with pytest.raises(ts.Error, match="the input 'X' is text"):
        ts.compile(to_onnx(model, words))
