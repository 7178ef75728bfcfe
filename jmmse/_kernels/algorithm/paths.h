// The whole algorithm. A device first defines its lanes, its loops, its tile sizes and Group.
//
// No part of a fast path may keep a reference to another. A compiler leaves an object that points into itself in
// memory, where no size is a constant: NVRTC then takes fifty times as long, and keeps no matrix in registers.
#pragma once

// clang-format off
#include "thresholds.h"
#include "linalg.h"
#include "inputs.h"
#include "model.h"
#include "information.h"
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
