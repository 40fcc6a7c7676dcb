from .control_variates.estimate import ArrayEstimate as ArrayEstimate
from .control_variates.estimate import zvcv as zvcv
from .diagnostics.goodness_of_fit import ArrayTest as ArrayTest
from .diagnostics.goodness_of_fit import stein_test as stein_test
from .kernel.ksd import ksd as ksd
from .thinning.thin import thin as thin
from .weights.stein_weights import stein_weights as stein_weights
