"""What a kernel cannot ask of a texture, and the host can."""

from __future__ import annotations

from retrograde.runtime.cuda import driver


def texel_scale(texture: int, axis: int) -> float:
    """As the IR's `TexelScale`."""
    api = driver.api()
    if not texture:  # as when the kernel reads it only under a flag
        return 0.0
    sampling = driver.call("cuTexObjectGetTextureDesc", texture)
    if sampling.filterMode != api.CUfilter_mode.CU_TR_FILTER_MODE_LINEAR:
        return 0.0
    resource = driver.call("cuTexObjectGetResourceDesc", texture)
    kind, kinds = resource.resType, api.CUresourcetype
    if kind == kinds.CU_RESOURCE_TYPE_LINEAR:  # which is never filtered
        return 0.0
    if kind == kinds.CU_RESOURCE_TYPE_MIPMAPPED_ARRAY:  # whose coordinates are always normalised
        array = driver.call("cuMipmappedArrayGetLevel", resource.res.mipmap.hMipmappedArray, 0)
    elif not sampling.flags & api.CU_TRSF_NORMALIZED_COORDINATES:
        return 1.0
    elif kind == kinds.CU_RESOURCE_TYPE_PITCH2D:
        return float((resource.res.pitch2D.width, resource.res.pitch2D.height, 0)[axis])
    else:
        array = resource.res.array.hArray
    shape = driver.call("cuArray3DGetDescriptor", array)
    return float((shape.Width, shape.Height, shape.Depth)[axis])
