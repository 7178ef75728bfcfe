// The whole algorithm. A device first defines its lanes, its loops, its tile sizes and Group.
#pragma once

// clang-format off
#include "linalg.h"
#include "inputs.h"
#include "fast.h"
#include "innovations.h"
#include "exchange.h"
#include "careful.h"
#include "pullback.h"
#include "reverse.h"
// clang-format on
