// These run on the host.
#include <cmath>
// Probes
// @one: fabsl, sqrtl, cbrtl, expl, exp2l, expm1l, logl, log2l, log10l, log1pl, sinl, cosl, tanl, asinl, acosl, atanl, sinhl, coshl, tanhl, asinhl, acoshl, atanhl, erfl, erfcl, lgammal, tgammal, floorl, ceill, truncl, rintl, nearbyintl, roundl, logbl
{ return float(@one(0.75)); }
// @two: fminl, fmaxl, fdiml, copysignl, fmodl, remainderl, powl, atan2l, hypotl
{ return float(@two(d2, d)); }
// The next number depends on the width.
// Not compared: nextafterl
