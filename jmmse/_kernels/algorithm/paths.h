// The whole algorithm. A device first defines its lanes, its loops, its tile sizes and Group.
#pragma once

// clang-format off
#include "thresholds.h"
#include "linalg.h"
#include "inputs.h"
#include "sides.h"
#include "bound.h"
#include "store.h"
#include "fast.h"
#include "orthogonal.h"
#include "innovations.h"
#include "elimination.h"
#include "exchange.h"
#include "rounding.h"
#include "careful.h"
#include "pullback.h"
#include "rotation.h"
#include "reverse.h"
// clang-format on
