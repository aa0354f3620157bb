"""JAX's primitives by name, in the families that the analyses of a program tell apart."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Linear in all of their operands together.
SUMS = _names("add add_any concatenate select_n stack sub")
# Linear in each of two operands.
PRODUCTS = _names("conv_general_dilated dot_general mul")
# Linear in one operand.
LINEAR_MAPS = _names(
    """broadcast_in_dim convert_element_type copy cumsum fft neg pad real reduce_sum reshape rev
    slice squeeze transpose"""
)
# Their operands have like units.
COMPARISONS = _names("atan2 eq ge gt le lt max min ne rem")
# The last bit of an operand can decide their value, or whether they have one.
JUMPS = _names("ceil eq floor ge gt le lt ne rem round sign")
PARTLY_DEFINED = _names("acos acosh asin atanh log pow rsqrt sqrt")
PERIODIC = _names("cos sin tan")
# Their operand has no unit.
TRANSCENDENTAL = PERIODIC | _names(
    """acos acosh asin asinh atan atanh bessel_i0e bessel_i1e cosh digamma erf erfc exp exp2
    expm1 lgamma log log1p log2 logistic sinh tanh"""
)
POWERS = {"cbrt": 1 / 3, "rsqrt": -0.5, "sqrt": 0.5, "square": 2}
ELEMENTWISE = (COMPARISONS | TRANSCENDENTAL).union(POWERS) | _names(
    """abs add and ceil complex conj convert_element_type copy div erf_inv floor igamma igammac
    imag integer_pow is_finite mul neg not or pow real round select_n sign stop_gradient sub
    faddeeva xor"""
)
# XLA writes these out as loops, with no call to a library.
INLINE = (ELEMENTWISE | SUMS | LINEAR_MAPS) - {"cumsum", "fft"} | _names(
    "custom_jvp_call iota jit split unstack"
)
FACTORISATIONS = _names("cholesky eig eigh geqp3 geqrf lu qr svd triangular_solve")
CALLBACKS = _names("buffer_callback pure_callback")
# JAX cannot differentiate these in one mode or in both, by some operand or by all.
PARTLY_DIFFERENTIABLE = CALLBACKS | _names(
    """eig ffi_call geqp3 geqrf hessenberg householder_product io_callback nextafter polygamma
    reduce_window regularized_incomplete_beta schur tridiagonal while zeta"""
)
CONTROL_FLOW = _names("cond scan while")
