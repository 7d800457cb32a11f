"""Two packages for nearest neighbours: `knn_cuda`, and the `knn_pytorch` of GraspNet."""

from cvops.compat import Adapter

adapter = Adapter("knn", "The packages `knn_cuda` and `knn_pytorch`.")
adapter.package("knn_cuda", contents=f"{__name__}.packages", keeps_fallbacks=True)
adapter.package("knn_pytorch", contents={})
adapter.extension("knn_pytorch.knn_pytorch", contents=f"{__name__}.packages:KNN_PYTORCH")
