"""Triton kernels. Those that are launched end in `_kernel`.

They are compiled with contraction off, so a product and a sum round separately unless `tl.fma` is written.
Upper-case parameters are fixed at compile time. Only `tl.constexpr` means anything to Triton as an
annotation, so these files carry no others.
"""
