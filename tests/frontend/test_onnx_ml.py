"""ONNX-ML's operators give what onnxruntime gives, on real exports and on hand-made nodes."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from skl2onnx import to_onnx
from sklearn import ensemble, feature_selection, linear_model, preprocessing, svm
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

import fpgaexpr as fx

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
X = RNG.normal(1, [1, 2, 3], (300, 3)).round(1).astype(np.float32)
TARGET = X[:, 0] + np.abs(X[:, 1]) + RNG.random(300)
FEW = {"n_estimators": 5, "random_state": 0}


def run_both(model, rows, folder):
    """Return a file's outputs from onnxruntime, with maps as arrays, and from a float32 design."""
    onnx.save(model, folder / "model.onnx")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    theirs = [
        [list(row.values()) for row in y] if isinstance(y, list) else y
        for y in session.run(None, {model.graph.input[0].name: rows})
    ]
    design = fx.compile(fx.load(folder / "model.onnx"), "c", samples=np.nan_to_num(rows))
    assert "not checked" not in str(design)
    ours = design(rows)
    return theirs, ours if isinstance(ours, tuple) else (ours,)


@pytest.mark.parametrize("names", [[-1, 1], [2, 5, 9], ["a", "b", "c"]], ids=str)
@pytest.mark.parametrize(
    "last",
    [
        linear_model.LogisticRegression(),
        svm.SVC(kernel="poly"),
        svm.SVC(probability=True, random_state=0),
        MLPClassifier((4,), max_iter=20, random_state=0),
        ensemble.RandomForestClassifier(**FEW),
        ensemble.GradientBoostingClassifier(**FEW),
    ],
    ids=lambda model: type(model).__name__,
)
def test_an_exported_classifier_gives_labels_and_scores(last, names, tmp_path):
    edges = np.quantile(TARGET, np.arange(1, len(names)) / len(names))
    labels = np.array(names)[np.digitize(TARGET, edges)]
    model = make_pipeline(preprocessing.StandardScaler(), last).fit(X[:100], labels[:100])
    theirs, ours = run_both(to_onnx(model, X[:1]), X, tmp_path)
    are_texts = isinstance(names[0], str)
    np.testing.assert_array_equal(np.array(names)[ours[0]] if are_texts else ours[0], theirs[0])
    is_iterated = getattr(last, "probability", None) is True
    np.testing.assert_allclose(ours[1], theirs[1], atol=0.01 if is_iterated else 1e-4)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(SimpleImputer(), linear_model.Ridge()),
        make_pipeline(preprocessing.Normalizer("max"), svm.SVR()),
        make_pipeline(
            feature_selection.SelectKBest(feature_selection.f_regression, k=2),
            ensemble.ExtraTreesRegressor(**FEW),
        ),
    ],
)
def test_an_exported_regressor(model, tmp_path):
    theirs, ours = run_both(to_onnx(model.fit(X[:100], TARGET[:100]), X[:1]), X, tmp_path)
    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-4)


def one_node(operator, outputs=1, version=3, type=TensorProto.FLOAT, **attributes):
    names = ["label", "y"][-outputs:]
    kinds = {"label": TensorProto.INT64, "y": type if version == 5 else TensorProto.FLOAT}
    graph = helper.make_graph(
        [helper.make_node(operator, ["x"], names, domain="ai.onnx.ml", **attributes)],
        "net",
        [helper.make_tensor_value_info("x", type, ["batch", 3])],
        [helper.make_tensor_value_info(name, kinds[name], None) for name in names],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def stumps(modes, prefix="target", columns=2, weights=None, **changed):
    """Return the attributes of one stump for each mode, with a threshold that many rows are at."""
    count = len(modes)
    return {
        "nodes_treeids": np.arange(count).repeat(3).tolist(),
        "nodes_nodeids": [0, 1, 2] * count,
        "nodes_featureids": (np.arange(count).repeat(3) % 3).tolist(),
        "nodes_values": [0.7, 0.0, 0.0] * count,
        "nodes_modes": [x for mode in modes for x in (f"BRANCH_{mode}", "LEAF", "LEAF")],
        "nodes_truenodeids": [1, 0, 0] * count,
        "nodes_falsenodeids": [2, 0, 0] * count,
        "nodes_missing_value_tracks_true": (np.arange(count).repeat(3) * 2 // count).tolist(),
        f"{prefix}_treeids": np.arange(count).repeat(2).tolist(),
        f"{prefix}_nodeids": [1, 2] * count,
        f"{prefix}_ids": (np.arange(2 * count) % columns).tolist(),
        f"{prefix}_weights": weights or RNG.normal(size=2 * count).tolist(),
        **changed,
    }


def tensor(values, dtype=np.float32):
    return numpy_helper.from_array(np.array(values, dtype))


MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"] * 2
BINARY = {"outputs": 2, "classlabels_int64s": [0, 1]}
NODES = {
    "every mode": one_node("TreeEnsembleRegressor", n_targets=2, **stumps(MODES)),
    "doubles": one_node(
        "TreeEnsembleRegressor", type=TensorProto.DOUBLE, n_targets=2, **stumps(MODES[:4])
    ),
    "average": one_node(
        "TreeEnsembleRegressor",
        n_targets=2,
        aggregate_function="AVERAGE",
        base_values=[1.0, 2.0],
        post_transform="SOFTMAX",
        **stumps(MODES[:2], target_ids=[0, 0, 1, 1]),
    ),
    "lone logit": one_node("TreeEnsembleClassifier", **BINARY, **stumps(MODES[:4], "class", 1)),
    "lone probability": one_node(
        "TreeEnsembleClassifier", **BINARY, **stumps(MODES[:2], "class", 1, [0.1, 0.4, 0.0, 0.3])
    ),
    "lone positive logit": one_node(
        "TreeEnsembleClassifier",
        **BINARY,
        post_transform="LOGISTIC",
        **stumps(MODES[:2], "class", 1, [0.1, 0.4, 0.0, 0.3]),
    ),
    "two scores": one_node("TreeEnsembleClassifier", **BINARY, **stumps(MODES[:4], "class", 2)),
    "opset 5": one_node(
        "TreeEnsemble",
        version=5,
        n_targets=2,
        tree_roots=[0, 2],
        nodes_modes=tensor([1, 6, 3], np.uint8),
        nodes_featureids=[0, 1, 2],
        nodes_splits=tensor([0.7, 0, 0.7]),
        nodes_truenodeids=[1, 0, 3],
        nodes_trueleafs=[0, 1, 1],
        nodes_falsenodeids=[2, 1, 4],
        nodes_falseleafs=[1, 1, 1],
        membership_values=tensor([0.7, 1, 2, np.nan]),
        leaf_targetids=[0, 1, 0, 1, 0],
        leaf_weights=tensor([1.5, 2, 4, 8, 16]),
    ),
    "lone linear score": one_node(
        "LinearClassifier",
        2,
        coefficients=[1.03, -1.0, 0.0],
        intercepts=[0.505],
        classlabels_ints=[3, 4],
    ),
    "binarizer": one_node("Binarizer", threshold=0.7),
    "falling scaler": one_node("Scaler", offset=[1.0], scale=[-2.0]),
    "largest": one_node("Normalizer", norm="MAX"),
    "imputer": one_node("Imputer", imputed_value_floats=[5.0], replaced_value_float=np.nan),
    "one hot": one_node("OneHotEncoder", cats_int64s=[0, 2, 1]),
    "vectorizer": one_node("FeatureVectorizer", inputdimensions=[3]),
    "encoder": one_node(
        "LabelEncoder", keys_floats=[0.7, 1.0], values_floats=[3.0, 4.5], default_float=9.0
    ),
}


@pytest.mark.parametrize("name", NODES)
def test_a_node_gives_what_onnxruntime_gives(name, tmp_path):
    model, draws = NODES[name], np.random.default_rng(0).random(X.shape)
    rows = np.where(draws < 0.3, np.float32(0.7), X)
    if name in ("every mode", "imputer"):
        rows[draws > 0.9] = np.nan
    if name == "doubles":  # 0.7 itself lies above the float32 threshold
        rows = rows.astype(np.float64).round(1)
        onnx.save(model, tmp_path / "model.onnx")
        theirs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": rows})
        ours = [fx.load(tmp_path / "model.onnx")(rows)]
    else:
        theirs, ours = run_both(model, rows, tmp_path)
    for got, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "reaches one of its nodes twice"),
        ({"nodes_truenodeids": [7, 0, 0]}, "a node that it does not have"),
        ({"nodes_featureids": [3, 0, 0]}, "a feature that an input of shape"),
        ({"nodes_values": [0.5]}, "differ in length"),
        ({"n_targets": 1 << 40}, "past the limit"),
        ({"aggregate_function": "MAX"}, "aggregate_function='MAX'"),
    ],
)
def test_faulty_trees_are_refused(changed, message, tmp_path):
    attributes = stumps(["LEQ"], **{"n_targets": 2, **changed})
    onnx.save(one_node("TreeEnsembleRegressor", **attributes), tmp_path / "model.onnx")
    with pytest.raises(fx.Error, match=message):
        fx.load(tmp_path / "model.onnx")
