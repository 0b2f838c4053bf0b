"""The symbols of the languages' own libraries, which every link has."""

import re

# The standard library, allocation, exceptions, and the functions of C that the compiler calls by itself.
RUNTIME_SYMBOL = re.compile(
    r"_Z(?:T[VITS]|GV)?N?K?[RO]?(?:S[tasiod]|9__gnu_cxx|10__cxxabiv1)|_Z(?:n[wa]|d[la])|_Unwind_|__cxa_|__gxx_"
    r"|(?:__)?(?:mem(?:cpy|move|set|cmp|chr)|str(?:len|cpy|n?cmp|chr))(?:_chk)?$|__u?(?:div|mod)[a-z]*ti\d$"
    r"|__stack_chk|_GLOBAL_OFFSET_TABLE_|__dso_handle|__libc_single_threaded"
)
