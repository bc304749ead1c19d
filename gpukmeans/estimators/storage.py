"""The model file: a ZIP of one JSON document and .npy arrays, with no pickle. See docs/model-format.md.

Public attributes are stored under their own names. A private attribute is stored only if its class declares
it in `_stored_private_attributes`, under the key given there, so renaming it does not change the file.
"""

import json
import os
import warnings
import zipfile
from typing import Any

import numpy as np
from array_api_compat import is_dask_array
from sklearn.utils.validation import check_is_fitted

import gpukmeans
from gpukmeans.atomic import atomic_path
from gpukmeans.estimators.serialization import decode_value, encode_value, make_member, read_member
from gpukmeans.estimators.sklearn_private import OUTPUT_CONFIG_ATTRIBUTE

FORMAT, VERSION, DOCUMENT = "gpukmeans model", 1, "model.json"

# Each model that a file may name, and the attribute that holds its centers.
MODELS = {
    "KMeans": "cluster_centers_",
    "MiniBatchKMeans": "cluster_centers_",
    "SoftKMeans": "cluster_centers_",
    "GaussianMixture": "means_",
}


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to `path` atomically."""
    check_is_fitted(model)
    model_class = next(
        base for base in type(model).__mro__ if base is getattr(gpukmeans, base.__name__, None)
    )
    defaults = model_class().get_params()
    parameters = {name: getattr(model, name) for name in defaults}
    if str(parameters["device"]).startswith("cuda"):
        parameters["device"] = "auto"  # the file must predict on a machine with no GPU
    parameters.pop("checkpoint", None)  # a refit elsewhere must not read or write this fit's path
    for name, value in parameters.items():
        if callable(value):
            warnings.warn(
                f"A model file cannot hold a function, so {name} is saved as its default.", stacklevel=3
            )
            parameters[name] = defaults[name]
    keys = {name: key for key, name in _get_private_attributes(model_class).items()}
    fitted = {
        keys.get(name, name): value
        for name, value in vars(model).items()
        if (name in keys or not name.startswith("_")) and name not in defaults and not is_dask_array(value)
    }
    with atomic_path(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        document = {
            "format": FORMAT,
            "version": VERSION,
            "model": model_class.__name__,
            "parameters": {name: encode_value(value, name, archive) for name, value in parameters.items()},
            "fitted": {key: encode_value(value, key, archive) for key, value in fitted.items()},
        }
        archive.writestr(make_member(DOCUMENT), json.dumps(document, indent=1, allow_nan=False))


def load(path: str | os.PathLike[str]) -> Any:
    """Read a model that `model.save` wrote. Nothing in the file is executed.

    Parameters
    ----------
    path : str or path-like

    Returns
    -------
    model : KMeans, MiniBatchKMeans, SoftKMeans or GaussianMixture
        Fitted, with NumPy arrays.

    Raises
    ------
    ValueError
        If the file is not a model, is damaged, or comes from a newer gpukmeans.

    Examples
    --------
    >>> from gpukmeans import KMeans, load
    >>> KMeans.from_centers([[0], [10]]).save("clusters.model")
    >>> load("clusters.model").predict([[9]]).tolist()
    [1]
    """
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                document = json.loads(read_member(DOCUMENT, archive))
                if document["format"] != FORMAT or document["version"] < 1:
                    raise ValueError("its format is not known")
                if document["version"] <= VERSION:
                    return _build_model(document, archive)
        except Exception as error:  # the ZIP, JSON and .npy parsers raise many exception types
            raise ValueError(f"{path} is damaged or is not a gpukmeans model: {error}") from error
    raise ValueError(
        f"{path} is in model format {document['version']}, and this gpukmeans reads up to {VERSION}. "
        "Install a newer gpukmeans."
    )


def _get_private_attributes(model_class: Any) -> dict[str, str]:
    """The name of each stored private attribute, by its key in the file."""
    return {"_sklearn_output_config": OUTPUT_CONFIG_ATTRIBUTE, **model_class._stored_private_attributes}


def _build_model(document: dict[str, Any], archive: zipfile.ZipFile) -> Any:
    if document["model"] not in MODELS:
        raise ValueError(f"there is no model called {document['model']!r}")
    model_class = getattr(gpukmeans, document["model"])
    model = model_class(
        **{key: decode_value(value, archive) for key, value in document["parameters"].items()}
    )
    model._validate_params()
    names = _get_private_attributes(model_class)
    for key, value in document["fitted"].items():
        if key in names or not key.startswith("_"):
            vars(model)[names.get(key, key)] = decode_value(value, archive)
    # The kernels do not check these shapes.
    centers, n_features = getattr(model, MODELS[document["model"]]), model.n_features_in_
    if centers.shape[1:] != (n_features,) or not centers.size or centers.dtype.kind != "f":
        raise ValueError(f"its centers are not rows of {n_features} floats")
    if not np.isfinite(centers).all():
        raise ValueError("its centers are not finite")
    return model
