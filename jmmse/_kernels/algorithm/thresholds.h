// The thresholds of thresholds.py, which gives their reasons. A test compares the two files.
#pragma once

constexpr Float kMaxAsymmetry = 1e-2;

constexpr Float kMaxInflation = 100;
constexpr Float kFastMargin = 16;
constexpr Float kRangeMargin = 1e8;

constexpr Float kRankRoundings = 2;
constexpr Float kAgreementRoundings = 4;
constexpr Float kAgreementSds = 4;
constexpr Float kArithmeticRoundings = 16;
constexpr Float kMaxUnitRatio = 100;
constexpr Float kMinSpreadShare = 1e-8;

constexpr Float kMaxMeanShift = 0.25;
constexpr Float kMaxSdChange = 0.05;
constexpr Float kImplausibleChi2 = 30;

constexpr Float kRegularPivot = 1e-3;
