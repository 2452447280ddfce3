"""The quantities that several parts of the diagnosis judge by. Each has one name and one value."""

# Ratios between two measurements.
SAME = 1.1  # up to which they are alike: identical runs on one GPU differ by up to 9%
MIN_EFFECT = 1.2  # from which a latency, a speed, a length or a rate has changed: twice that difference
SLOW = 1.3  # times the usual step, in a short interval: identical runs drift by 15% from second to second
HOT = 1.25  # times an even share of the requests, or the usual arrivals
DRIFT = 0.05  # the share by which an engine's speed, or a good model of it, is off from run to run

# How many observations it takes.
MIN_REPEATS = 3  # of an event, to rule out a wrong timestamp or a coincidence
MIN_IN_TAIL = 5  # slow or failed requests: fewer are an accident, and give no percentile
MIN_FOR_PATTERN = 8  # requests, gaps or intervals, to show that they have something in common
MIN_FOR_MEDIAN = 20  # requests, to give a median, a mean or a speed
MIN_FOR_FIT = 50  # requests, to give an engine's settings or the share that was traced
MIN_FOR_P99 = 100  # requests: with fewer, a P99 is just the slowest one
LARGEST_TEST = 200_000  # requests: more are a service's own traffic, and too slow to search for a pattern

# Chance. Both are strict, because each test is tried at many moments, or on many replicas.
CHANCE = 1e-4  # the p-value below which a coincidence is ruled out
SIGMAS = 4  # the standard deviations that say the same

# Shares of some requests, or of their time.
FEW = 0.05  # exceptions, which any rule has
MATERIAL = 0.15  # enough to be worth a mention
MAJORITY = 0.5  # enough to choose between two readings
MOST = 0.8  # enough to speak for the whole
NEARLY_ALL = 0.9  # the rest cannot change a verdict
MANY_FAILED = 0.01  # more than the slowest 1% holds

# Quantiles.
FASTEST = 0.05  # of a time: these met nothing at all, not even a running step
QUICK = 0.1  # of a time: these met no queue
UNDISTURBED = 0.25  # of a time: below the median, which includes others' prefills
PEAK = 0.98  # of a load or a length: the most that there was, without the outliers

# The KV cache in use. The next request does not fit well before the last block is taken.
KV_FULL = 0.9
KV_ROOMY = 0.7  # below this, memory held nobody back

# Prompt tokens that take a GPU as long as an empty step: the corner of its roofline.
FEWEST_TOKENS_A_STEP = 60
USUAL_TOKENS_A_STEP = 300  # of a dense model, at most; taken where nothing measures it
MOST_TOKENS_A_STEP = 1000  # as on a mixture of experts

AT_LIMIT = 0.04  # of a limit: the load seems this far off it, as ends and starts are seen out of order
STALL_STEPS = 15  # a briefer pause is lost among prefills and jitter
EXAMPLES = 1000  # requests or moments, evenly spaced, that stand for any number
POOR_FIT = 0.1  # the error from which a model gives no speed, and gets a warning
