"""spconv's switches. Code may read and assign them, and none has any effect."""

ALL_WEIGHT_IS_KRSC = True
DISABLE_JIT = False
FILTER_HWIO = False
NDIM_DONT_CARE = 3
PACKAGE_NAME = "spconv"
SAVED_WEIGHT_LAYOUT = ""  # loading reads SPCONV_SAVED_WEIGHT_LAYOUT from the environment
SPCONV_ALLOW_TF32 = False  # torch.backends.cuda.matmul decides
SPCONV_CPP_GEMM = True
SPCONV_CPP_INDICE_PAIRS = True
SPCONV_CPP_INDICE_PAIRS_IGEMM = False
SPCONV_DEBUG_SAVE_PATH = ""
SPCONV_DEBUG_WEIGHT = False
SPCONV_DIRECT_TABLE_HASH_SIZE_SCALE = 1.1
SPCONV_DO_SORT = True
SPCONV_FX_TRACE_MODE = False
SPCONV_USE_DIRECT_TABLE = True
