"""Each estimator's trace gives what the estimator gives, and a refusal names the step."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import (
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_selection,
    linear_model,
    naive_bayes,
    preprocessing,
    random_projection,
    svm,
    tree,
)
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline, make_union
from xgboost import XGBClassifier, XGBRegressor

import fpgaexpr as fx

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
# Readings with two decimals, so that unseen rows lie exactly at thresholds. The last is a category.
X = np.column_stack([RNG.gamma(4, [0.1, 0.5, 3, 0.2], (400, 4)).round(2), RNG.integers(0, 3, 400)])
TARGET = 4 * X[:, 0] + np.sin(X[:, 1]) + X[:, 2] / 6 + (X[:, 4] == 1) + RNG.random(400)
TRAIN, TEST = slice(150), slice(150, None)
FEW = {"n_estimators": 6, "random_state": 0}
LIGHT = {**FEW, "verbose": -1, "n_jobs": 1, "min_child_samples": 5}


def classes(count):
    return np.digitize(TARGET, np.quantile(TARGET, np.arange(1, count) / count))


def scaled(model):
    return make_pipeline(preprocessing.StandardScaler(), model)


CLASSIFIERS = [
    scaled(linear_model.LogisticRegression()),
    linear_model.RidgeClassifier(),
    *(
        scaled(linear_model.SGDClassifier(x, random_state=0))
        for x in ("log_loss", "modified_huber")
    ),
    scaled(svm.LinearSVC()),
    *(scaled(svm.SVC(kernel=kernel)) for kernel in ("linear", "poly", "rbf", "sigmoid")),
    svm.NuSVC(gamma=2, decision_function_shape="ovo"),
    scaled(svm.SVC(break_ties=True)),
    CalibratedClassifierCV(scaled(svm.SVC()), cv=2),
    scaled(MLPClassifier((5, 4), "tanh", max_iter=20, random_state=0)),
    naive_bayes.GaussianNB(),
    naive_bayes.MultinomialNB(),
    naive_bayes.ComplementNB(),
    naive_bayes.BernoulliNB(binarize=0.7),
    discriminant_analysis.LinearDiscriminantAnalysis(),
    discriminant_analysis.QuadraticDiscriminantAnalysis(),
    GridSearchCV(tree.DecisionTreeClassifier(random_state=0), {"max_depth": [2, 4]}, cv=2),
    scaled(ensemble.RandomForestClassifier(**FEW)),
    ensemble.ExtraTreesClassifier(max_depth=4, **FEW),
    ensemble.GradientBoostingClassifier(**FEW),
    ensemble.HistGradientBoostingClassifier(max_iter=4),
    scaled(XGBClassifier(n_jobs=1, **FEW)),
    LGBMClassifier(**LIGHT),
]
REGRESSORS = [
    linear_model.Ridge(),
    scaled(linear_model.SGDRegressor(random_state=0)),
    linear_model.PoissonRegressor(),
    *(scaled(kind()) for kind in (svm.SVR, svm.NuSVR, svm.LinearSVR)),
    scaled(MLPRegressor(hidden_layer_sizes=(5,), max_iter=20, random_state=0)),
    tree.DecisionTreeRegressor(random_state=0),
    ensemble.RandomForestRegressor(**FEW),
    ensemble.GradientBoostingRegressor(**FEW),
    ensemble.HistGradientBoostingRegressor("poisson", max_iter=4),
    XGBRegressor(n_jobs=1, **FEW),
    XGBRegressor(objective="reg:gamma", n_jobs=1, **FEW),
    LGBMRegressor(objective="poisson", **LIGHT),
    LGBMRegressor(boosting_type="rf", subsample=0.7, subsample_freq=1, **LIGHT),
]
TRANSFORMERS = [
    preprocessing.StandardScaler(with_mean=False),
    preprocessing.RobustScaler(),
    preprocessing.MinMaxScaler((-1, 2), clip=True),
    preprocessing.MaxAbsScaler(),
    scaled(preprocessing.PowerTransformer()),
    *(preprocessing.Normalizer(norm) for norm in ("l1", "l2", "max")),
    preprocessing.Binarizer(threshold=1),
    preprocessing.PolynomialFeatures(3),
    preprocessing.FunctionTransformer(np.log1p),
    SimpleImputer(missing_values=0, add_indicator=True),
    make_union(decomposition.PCA(2, whiten=True), decomposition.TruncatedSVD(2)),
    decomposition.IncrementalPCA(2),
    random_projection.SparseRandomProjection(3, random_state=0),
    feature_selection.SelectKBest(k=2),
    make_pipeline(discriminant_analysis.LinearDiscriminantAnalysis(), linear_model.Ridge()),
]


def name_of(model):
    return type(model[-1] if hasattr(model, "steps") else model).__name__


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("model", CLASSIFIERS, ids=name_of)
def test_a_classifier_gives_its_labels_and_then_its_probabilities_or_scores(model, count):
    model.fit(X[TRAIN], classes(count)[TRAIN])
    labels, second = fx.trace(model, X[:1])(X[TEST])
    method = getattr(model, "predict_proba", None) or model.decision_function
    np.testing.assert_array_equal(labels, model.predict(X[TEST]))
    np.testing.assert_allclose(second, method(X[TEST]).reshape(second.shape), 1e-6, 1e-6)


@pytest.mark.parametrize("count", [2, 5])
def test_libsvms_probabilities_are_within_its_own_tolerance(count):
    model = scaled(svm.SVC(probability=True, random_state=0)).fit(X[TRAIN], classes(count)[TRAIN])
    labels, probabilities = fx.compile(fx.trace(model, X[0]), "c", samples=X).simulate(X[TEST])
    np.testing.assert_array_equal(labels, model.predict(X[TEST]))
    np.testing.assert_allclose(probabilities, model.predict_proba(X[TEST]), atol=0.01)


@pytest.mark.parametrize("model", REGRESSORS + TRANSFORMERS, ids=name_of)
def test_a_regressor_or_a_transformer_gives_one_output(model):
    model.fit(X[TRAIN], classes(4)[TRAIN] if model in TRANSFORMERS else TARGET[TRAIN])
    wanted = (getattr(model, "predict", None) or model.transform)(X[TEST])
    got = fx.trace(model, X[:1])(X[TEST])
    np.testing.assert_allclose(got, wanted.reshape(len(wanted), -1), 1e-5, 1e-9)


@pytest.mark.parametrize(
    "model", [ensemble.RandomForestRegressor(**FEW), MultiOutputRegressor(svm.SVR())]
)
def test_several_targets_are_the_columns_of_the_output(model):
    model.fit(X[TRAIN], np.column_stack([TARGET, X[:, 1]])[TRAIN])
    np.testing.assert_allclose(fx.trace(model, X[0])(X[TEST]), model.predict(X[TEST]))


@pytest.mark.parametrize(
    ("names", "numbers"),
    [([-1, 5, 70000], [-1, 5, 70000]), ([1.0, 2.0, 4.0], [1, 2, 4]), (["a", "b", "c"], [0, 1, 2])],
)
def test_a_label_is_the_class_if_that_is_a_number_and_else_its_position(names, numbers):
    model = naive_bayes.GaussianNB().fit(X, np.array(names)[classes(3)])
    design = fx.compile(fx.trace(model, X[:1]), "c", samples=X)
    wanted = np.array(numbers)[np.searchsorted(names, model.predict(X))]
    np.testing.assert_array_equal(design.simulate(X)[0], wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "last",
    [
        ensemble.RandomForestClassifier(**FEW),
        XGBClassifier(n_jobs=1, **FEW),
        LGBMClassifier(**LIGHT),
    ],
    ids=name_of,
)
def test_float32_trees_behind_a_table_of_scalers_decide_as_the_estimator_does(last, dtype):
    frame = pd.DataFrame(X.astype(dtype), columns=list("abcde"))
    frame.loc[::7, "b"] = np.nan
    columns = ColumnTransformer(
        [
            ("two", scaled(preprocessing.MinMaxScaler()), ["c", "a"]),
            ("one", preprocessing.RobustScaler(), ["b"]),
            ("kind", preprocessing.OneHotEncoder(drop="first", dtype=dtype), ["e"]),
        ],
        remainder="passthrough",
    )
    model = make_pipeline(columns, last).fit(frame[TRAIN], classes(3)[TRAIN])
    design = fx.compile(fx.trace(model, frame), "c", samples=frame.dropna())
    labels, probabilities = design.simulate(frame)
    np.testing.assert_array_equal(labels, model.predict(frame))
    np.testing.assert_allclose(probabilities, model.predict_proba(frame), atol=1e-6)
    assert "not checked" not in str(design)


def test_a_changed_estimator_is_caught_when_compiling():
    model = linear_model.LogisticRegression().fit(X, classes(3))
    program = fx.trace(model, X[:1])
    model.coef_ = -model.coef_
    with pytest.raises(fx.Error, match="differs from the source model"):
        fx.compile(program, "c", samples=X)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (scaled(KNeighborsClassifier()), "layer 'kneighborsclassifier' is a KNeighborsClassifier"),
        (svm.SVC(kernel=lambda a, b: a @ b.T), "has a kernel of its own"),
        (ensemble.HistGradientBoostingClassifier(max_iter=1, categorical_features=[4]), "categor"),
        (LGBMClassifier(linear_tree=True, **LIGHT), "linear models for leaves"),
        (XGBClassifier(objective="binary:hinge", n_jobs=1, **FEW), "objective 'binary:hinge'"),
    ],
)
def test_a_refusal_names_the_step_and_the_cause(model, message):
    with pytest.raises(fx.Error, match=message):
        fx.trace(model.fit(X, classes(2)), X[:1])


def test_a_wrong_example_or_an_unfitted_estimator_is_refused():
    frame = pd.DataFrame(X, columns=list("abcde"))
    model = linear_model.Ridge().fit(frame, TARGET)
    for example, message in [
        (X[:1, :3], "rows of 5 features"),
        (frame[list("bacde")], "not those that the estimator was fitted on"),
        ([["red"] * 5], "no array of numbers"),
    ]:
        with pytest.raises(fx.Error, match=message):
            fx.trace(model, example)
    with pytest.raises(fx.Error, match="Ridge is not fitted"):
        fx.trace(linear_model.Ridge(), X[:1])


@pytest.mark.parametrize("number", ["float32", "int8"])
def test_the_folder_names_the_features_and_the_classes(number, tmp_path):
    rows = np.random.default_rng(0).normal(size=(400, 2))
    table = pd.DataFrame(rows, columns=["ash", "hue `x`"])
    model = linear_model.LogisticRegression().fit(table, np.where(rows[:, 0] > 0, "red", "white"))
    fx.compile(fx.trace(model, table[:1]), "c", number=number, samples=table).write(tmp_path / "c")
    manifest = fx.Design.read(tmp_path / "c").retarget("formula").manifest
    assert manifest["inputs"][0]["features"] == ["ash", "hue `x`"]
    assert manifest["outputs"][0]["classes"] == ["red", "white"]
    readme = (tmp_path / "c/README.md").read_text()
    assert "0 `ash`, 1 `hue _x_`." in readme
    assert "0 `red`, 1 `white`." in readme
