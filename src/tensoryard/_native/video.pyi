import numpy as np

def yuv_to_rgb(
    y: np.ndarray,
    y_stride: int,
    u: np.ndarray,
    u_stride: int,
    v: np.ndarray,
    v_stride: int,
    is_half_wide: bool,
    is_half_high: bool,
    red_weight: float,
    blue_weight: float,
    is_full_range: bool,
    out: np.ndarray,
    /,
) -> None:
    """Fill `out`, (H, W, 3), from the bytes of 8-bit planes. The weights are those of luma."""
