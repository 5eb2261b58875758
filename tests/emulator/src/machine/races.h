// The happens-before checker.
#pragma once

class RaceChecker {};
