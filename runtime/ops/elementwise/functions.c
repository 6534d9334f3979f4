/* Element-wise functions of real numbers: logarithms, angles, and special functions. */
#include "ops/expression_rows.h"

static dt_status in_float64(const dt_call *call, dt_typing *typing) {
    if (dt_promote_from(call, 0) == DT_COMPLEX64) {
        return dt_invalid("does not take complex64");
    }
    return dt_resolve_dtypes(call, DT_FLOAT64, DT_FLOAT64, typing);
}

#define OF_X(row, text) DT_OF_X(row, dt_floating_typing, text), DT_IN_PLACE
#define OF_X_AND_Y(row, text) DT_OF_X_AND_Y(row, dt_floating_typing, text), DT_IN_PLACE

/* clang-format off */
static dt_expression_row rows[] = {
    /* ---- Powers and logarithms ---- */
    {OF_X(expm1, "exp(x) - 1, which stays accurate near 0."), DT_ALSO("special.expm1"),
     .op.formula = DT_FORMULA_expm1,
     .gradients = {"grad * (result + 1)"}},
    {OF_X(log1p, "log(1 + x), which stays accurate near 0."), DT_ALSO("special.log1p"),
     .op.formula = DT_FORMULA_log1p,
     .gradients = {"grad / (x + 1)"}},
    {OF_X(log2, "The logarithm to the base 2."),
     .op.formula = DT_FORMULA_log2,
     .gradients = {"grad / (x * ln2)"}},
    {OF_X(log10, "The logarithm to the base 10."),
     .op.formula = DT_FORMULA_log10,
     .gradients = {"grad / (x * 2.302585092994046)"}},
    {OF_X(exp2, "2 to the power x."), DT_ALSO("special.exp2"),
     .value = "2^x",
     .gradients = {"grad * result * ln2"}},
    {OF_X_AND_Y(ldexp, "x times 2 to the power y."),
     .value = "x * 2^y",
     .gradients = {"grad * 2^y", "grad * result * ln2"}},
    {DT_OF_X_AND_Y(float_power, in_float64, "x to the power y, in float64."),
     .value = "x^y"},
    {OF_X(reciprocal, "1 / x."),
     .value = "1 / x",
     .gradients = {"-grad * (result * result)"}},
    {OF_X_AND_Y(hypot, "sqrt(x^2 + y^2), without overflow."),
     .value = "a = abs(x); b = abs(y); long = maximum(a, b); ratio = minimum(a, b) / long;"
              "where(a == inf | b == inf, inf, where(long == 0, 0, long * sqrt(1 + ratio^2)))",
     .gradients = {"grad * (x / result)", "grad * (y / result)"}},
    {DT_OF_X_AND_Y(logaddexp, dt_floating_typing, "log(exp(x) + exp(y)), without overflow."),
     .value = "maximum(x, y) + log1p(exp(where(x == y, 0, -abs(x - y))))",
     .gradients = {"grad * sigmoid(x - y)", "grad * sigmoid(y - x)"}},
    {DT_OF_X_AND_Y(logaddexp2, dt_floating_typing, "log2(2^x + 2^y), without overflow."),
     .value = "maximum(x, y) + log1p(2^where(x == y, 0, -abs(x - y))) / ln2",
     .gradients = {"grad / (1 + 2^(y - x))", "grad / (1 + 2^(x - y))"}},
    {OF_X_AND_Y(xlogy, "x * log(y), but 0 where x is 0."), DT_ALSO("special.xlogy"),
     .value = "where(x == 0 & !isnan(y), 0, x * log(y))",
     .gradients = {"where(x == 0 & y <= 0, 0, xlogy(grad, y))", "grad * x / y"}},
    {DT_OF_X_AND_Y(special.xlog1py, dt_floating_typing, "x * log1p(y), but 0 where x is 0."),
     .value = "where(x == 0 & !isnan(y), 0, x * log1p(y))",
     .gradients = {"where(x == 0 & y <= -1, 0, grad * log1p(y))", "grad * x / (y + 1)"}},
    {DT_OF_X(special.entr, dt_floating_typing, "-x * log(x), but 0 at 0 and -infinity below."),
     .value = "where(x < 0, -inf, -xlogy(x, x))",
     .gradients = {"-grad * (1 + log(x))"}},
    {DT_ROW(logit, dt_floating_typing,
            "log(x / (1 - x)), the inverse of `sigmoid`. With `eps`, x is first limited to "
            "[eps, 1 - eps].", DT_OPERAND("x"), DT_SETTING("eps", NAN)),
     DT_IN_PLACE, DT_ALSO("special.logit"),
     .value = "p = given(eps) ? where(x < eps, eps, clamp(x, none, 1 - eps)) : x; log(p / (1 - p))",
     .gradients = {"slope = where(x < 0 | x > 1, nan, grad / (x * (1 - x)));"
                   "given(eps) ? where(x < eps | x > 1 - eps, 0, slope) : slope"}},

    /* ---- Angles, in radians ---- */
    {OF_X(deg2rad, "Degrees as radians."),
     .value = "x * (pi / 180)"},
    {OF_X(rad2deg, "Radians as degrees."),
     .value = "x * (180 / pi)"},
    {OF_X(tan, "The tangent, of radians."),
     .value = "sin(x) / cos(x)",
     .gradients = {"grad * (1 + result^2)"}},
    {OF_X(sinc, "sin(pi x) / (pi x), and 1 at 0."), DT_ALSO("special.sinc"),
     .value = "a = pi * x; where(x == 0, 1, sin(a) / a)",
     .gradients = {"a = pi * x; where(x == 0, 0, grad * (cos(a) - sin(a) / a) / x)"}},
    {DT_ROW(atan2, dt_floating_typing, "The angle of the point (x, y), from -pi to pi.",
            DT_OPERAND("y"), DT_OPERAND("x")), DT_IN_PLACE, DT_ALSO("arctan2"),
     .op.formula = DT_FORMULA_atan2,
     .gradients = {"size = x^2 + y^2; grad * x * where(size == 0, 0, 1 / size)",
                   "size = x^2 + y^2; grad * -y * where(size == 0, 0, 1 / size)"}},
    {OF_X(atan, "The inverse of `tan`."), DT_ALSO("arctan"),
     .value = "atan2(x, 1)",
     .gradients = {"grad / (1 + x^2)"}},
    {OF_X(asin, "The inverse of `sin`."), DT_ALSO("arcsin"),
     .value = "atan2(x, sqrt((1 - x) * (1 + x)))",
     .gradients = {"grad * rsqrt((1 - x) * (1 + x))"}},
    {OF_X(acos, "The inverse of `cos`."), DT_ALSO("arccos"),
     .value = "atan2(sqrt((1 - x) * (1 + x)), x)",
     .gradients = {"-grad * rsqrt((1 - x) * (1 + x))"}},

    /* ---- Hyperbolic functions. Each avoids cancelling near 0, and overflowing too soon ---- */
    {OF_X(cosh, "The hyperbolic cosine."),
     .value = "root = exp(abs(x) / 2); root / 2 * root + 0.5 / root / root",
     .gradients = {"grad * sinh(x)"}},
    {OF_X(sinh, "The hyperbolic sine."),
     .value = "tanh(x) * cosh(x)",
     .gradients = {"grad * cosh(x)"}},
    {OF_X(asinh, "The inverse of `sinh`."), DT_ALSO("arcsinh"),
     .value = "a = abs(x);"
              "copysign(where(a > 1e9, log(a) + ln2, log1p(a + a^2 / (1 + sqrt(1 + a^2)))), x)",
     .gradients = {"grad * rsqrt(x^2 + 1)"}},
    {OF_X(acosh, "The inverse of `cosh`."), DT_ALSO("arccosh"),
     .value = "where(x > 1e9, log(x) + ln2, log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))",
     .gradients = {"grad * rsqrt((x - 1) * (x + 1))"}},
    {OF_X(atanh, "The inverse of `tanh`."), DT_ALSO("arctanh"),
     .value = "a = abs(x); copysign(log1p(a / (1 - a) * 2) / 2, x)",
     .gradients = {"grad / ((1 - x) * (1 + x))"}},

    /* ---- The error function ---- */
    {OF_X(erfc, "1 - erf(x), which stays accurate for large x."), DT_ALSO("special.erfc"),
     .op.formula = DT_FORMULA_erfc,
     .gradients = {"grad * exp(-x^2) * (-2 / pi^0.5)"}},
    {DT_OF_X(special.ndtr, dt_floating_typing, "The standard normal distribution function."),
     .value = "erfc(x * -0.5^0.5) / 2"},
    /* Winitzki's guess has two or three right digits, and each step triples them. */
    {OF_X(erfinv, "The inverse of `erf`."), DT_ALSO("special.erfinv"),
     .value = "a = abs(x); w = -(log1p(-a) + log1p(a)); t = 2 / (pi * 0.147) - w / 2;"
              "guess = sqrt(abs(w) / 0.147 / (sqrt(t^2 + w / 0.147) + t));"
              "y = erfinv_step(erfinv_step(erfinv_step(where(a < 0.01, a, guess), a), a), a);"
              "copysign(where(a == 1, inf, y), x)",
     .gradients = {"grad * exp(result^2) * (pi^0.5 / 2)"}},
    /* One step of Halley's method for erf(x) = y. */
    {DT_OF_X_AND_Y(erfinv_step, dt_floating_typing, NULL),
     .value = "step = where(y < 0.5, erf(x) - y, 1 - y - erfc(x)) * exp(x^2) * (pi^0.5 / 2);"
              "x - step / (1 + x * step)"},

    /* ---- The gamma function ---- */
    {OF_X(lgamma, "The logarithm of the gamma function's absolute value."),
     DT_ALSO("special.gammaln"),
     .op.formula = DT_FORMULA_lgamma,
     .gradients = {"grad * digamma(x)"}},
    /* A negative x is reflected. Some steps of the recurrence reach the range of Stirling's series. */
    {OF_X(digamma, "The derivative of `lgamma`."), DT_ALSO("special.digamma|special.psi"),
     .value = "z = where(x < 0, 1 - x, x); u = z + 10; v = 1 / u^2;"
              "steps = 1/z + 1/(z + 1) + 1/(z + 2) + 1/(z + 3) + 1/(z + 4) + 1/(z + 5) + 1/(z + 6)"
              "  + 1/(z + 7) + 1/(z + 8) + 1/(z + 9);"
              "tail = v * (1/12 - v * (1/120 - v * (1/252 - v * (1/240 - v * (1/132 - v/47.4)))));"
              "part = frac(x); turn = where(part == 0, nan, pi / tan(pi * part));"
              "log(u) - 0.5 / u - tail - steps - where(x < 0, turn, 0)",
     .gradients = {"z = where(x < 0.5, 1 - x, x); u = z + 6; v = 1 / u^2;"
                   "slope = 1/z^2 + 1/(z + 1)^2 + 1/(z + 2)^2 + 1/(z + 3)^2 + 1/(z + 4)^2"
                   "  + 1/(z + 5)^2 + (1 + 0.5 / u + v * (1/6 - v * (1/30 - v/42))) / u;"
                   "grad * where(x < 0.5, (pi / sin(pi * x))^2 - slope, slope)"}},
};
/* clang-format on */

DT_ELEMENTWISE_OPS("elementwise", rows)
