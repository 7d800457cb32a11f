"""The names and argument orders of the DCNv2 extension that many repositories carry a copy of."""

from cvops.ops.deform_psroi_pool import DeformRoIPooling, DeformRoIPoolingPack, _DeformRoIPooling

__all__ = ["DeformRoIPooling", "DeformRoIPoolingPack", "_DeformRoIPooling"]
