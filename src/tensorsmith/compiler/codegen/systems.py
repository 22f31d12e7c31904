"""What the toolchain knows of each operating system: its format, its headers and its libraries."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from tensorsmith.common.target import Target
from tensorsmith.compiler.ir.intrinsics import INTRINSICS

Format = Literal["ELF", "Mach-O", "PE", "WebAssembly"]


@dataclass(frozen=True)
class System:
    """`triple` is clang's, with the oldest version of the system that a library runs on.

    `headers` are folders of the `ziglang` package. In both, `{arch}` and `{family}` stand for the
    architecture. `imports` has, for each library, all the functions that ours may take from it.
    """

    format: Format
    triple: str
    headers: tuple[str, ...]
    imports: Mapping[str, str] = field(default_factory=dict)
    flags: tuple[str, ...] = ()


def _both_precisions(*names: str) -> str:
    return " ".join(f"{name} {name}f" for name in names)


_ISO_C = """calloc free getenv malloc memchr memcmp memcpy memmove memset qsort realloc strchr
strcmp strcpy strcspn strlen strncmp strrchr strspn strstr strtol strtoll"""
_POSIX = """clock_gettime getpid posix_memalign pthread_create pthread_join pthread_sigmask
sched_yield sigfillset snprintf vsnprintf"""
_LINUX = f"""{_ISO_C} {_POSIX} __cxa_atexit __cxa_finalize __sched_cpucount __tls_get_addr close
fclose fdopen getauxval getdelim madvise open read sched_getaffinity sched_setaffinity syscall"""
_DL = "dlclose dlopen dlsym"
_MATH = _both_precisions("fmod", *sorted({f.libm for f in INTRINSICS.values() if f.libm}))
# The C compiler turns some calls into others.
_LINUX_MATH = f"{_MATH} {_both_precisions('ldexp', 'sincos')}"
_DARWIN = f"""{_ISO_C} {_POSIX} {_DL} {_MATH} __chkstk_darwin __cxa_atexit __exp10 __exp10f
__sincos_stret __sincosf_stret _tlv_bootstrap bzero ldexp ldexpf memset_pattern16
pthread_cond_broadcast pthread_cond_wait pthread_mutex_lock pthread_mutex_unlock
sysctlbyname"""
_KERNEL32 = """AcquireSRWLockExclusive CloseHandle CreateThread FreeLibrary FreeLibraryAndExitThread
GetCurrentProcess GetLogicalProcessorInformation GetModuleHandleA GetModuleHandleExA GetProcAddress
GetProcessAffinityMask LoadLibraryA QueryPerformanceCounter QueryPerformanceFrequency
ReleaseSRWLockExclusive SleepConditionVariableSRW SwitchToThread WaitForSingleObject
WakeAllConditionVariable"""
_UCRT = f"{_ISO_C} {_MATH} __stdio_common_vsprintf _aligned_free _aligned_malloc ldexp"

_MUSL_HEADERS = ("{arch}-linux-musl", "generic-musl")

_SYSTEMS = {
    "linux-gnu": System(
        "ELF",
        "{arch}-linux-gnu",
        ("{family}-linux-gnu", "generic-glibc", "{family}-linux-any", "any-linux-any"),
        {"libc.so.6": f"{_LINUX} {_DL} bcmp sysconf", "libm.so.6": _LINUX_MATH},
        ("-D__GLIBC_MINOR__=28",),
    ),
    "linux-musl": System(
        "ELF",
        "{arch}-linux-musl",
        _MUSL_HEADERS,
        {"libc.so": f"{_LINUX} {_DL} {_LINUX_MATH} bcmp sysconf"},
    ),
    # The package has no headers of Android's. In what the runtime uses, musl's agree with them.
    "linux-android": System(
        "ELF",
        "{arch}-linux-android29",
        _MUSL_HEADERS,
        {"libc.so": _LINUX, "libm.so": _LINUX_MATH, "libdl.so": _DL},
    ),
    "macos": System("Mach-O", "{arch}-apple-macos11.0", ("any-darwin-any",)),
    "ios": System("Mach-O", "{arch}-apple-ios15.0", ("any-darwin-any",), {"System": _DARWIN}),
    "windows-gnu": System(
        "PE",
        "{arch}-windows-gnu",
        ("any-windows-any",),
        {"kernel32.dll": _KERNEL32, "ucrtbase.dll": _UCRT},
        ("-D__MSVCRT_VERSION__=0xE00", "-D__USE_MINGW_ANSI_STDIO=0", "-D__CRT__NO_INLINE"),
    ),
    "wasi": System("WebAssembly", "{arch}-wasip1", ("wasm-wasi-musl", "generic-musl")),
}
_FAMILIES = {"x86_64": "x86", "riscv64": "riscv"}


def system_of(target: Target) -> System:
    architecture, _, name = target.triple.partition("-")
    system = _SYSTEMS[name]
    names = {"arch": architecture, "family": _FAMILIES.get(architecture, architecture)}
    headers = tuple(folder.format(**names) for folder in system.headers)
    return replace(system, triple=system.triple.format(**names), headers=headers)
