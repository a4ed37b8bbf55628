"""A scikit-learn pipeline with numbers and strings, compiled and given a DataFrame."""

import numpy as np
import pandas as pd
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import onnxjit


def main() -> None:
    rng, rows = np.random.default_rng(0), 2000
    minutes = rng.exponential(30, rows).astype(np.float32)
    plans = rng.choice(["free", "basic", "team"], rows)
    customers = pd.DataFrame({"minutes a day": minutes, "plan": plans})
    outcomes = np.where((minutes < 20) & (plans == "free"), "leaves", "stays")

    columns = make_column_transformer(
        (SimpleImputer(), ["minutes a day"]), (OneHotEncoder(), ["plan"])
    )
    pipeline = make_pipeline(columns, RandomForestClassifier(random_state=0)).fit(
        customers, outcomes
    )
    model = onnxjit.compile(to_onnx(pipeline, customers[:1], options={"zipmap": False}))

    new = pd.DataFrame({"plan": ["free", "free", "team"], "minutes a day": [3, None, 3]})
    labels, probabilities = model(new)
    print(new.assign(label=labels, leaving=probabilities[:, 0]))
    print(model.report())


if __name__ == "__main__":
    main()
