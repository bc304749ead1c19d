# The exports for editors and type checkers. At run time, __init__.py imports each one on first use.

from gpukmeans import datasets as datasets
from gpukmeans import plot as plot
from gpukmeans.estimators.batched import kmeans_batched as kmeans_batched
from gpukmeans.estimators.kmeans import KMeans as KMeans
from gpukmeans.estimators.minibatch import MiniBatchKMeans as MiniBatchKMeans
from gpukmeans.estimators.mixture import GaussianMixture as GaussianMixture
from gpukmeans.estimators.one_dimension import kmeans_1d as kmeans_1d
from gpukmeans.estimators.seeding import kmeans_plusplus as kmeans_plusplus
from gpukmeans.estimators.selection import choose_k as choose_k
from gpukmeans.estimators.selection import silhouette_score as silhouette_score
from gpukmeans.estimators.soft import SoftKMeans as SoftKMeans
from gpukmeans.estimators.storage import load as load

__version__: str
