"""Links the runtime for Android without the NDK, against stand-ins for bionic's libraries."""

import re
from collections.abc import Sequence
from pathlib import Path

from .zig import SOURCE_FOLDER, compile_objects, run_zig

OLDEST_LEVEL = 28
"""Android 9's API level. It brought `posix_spawn` and Vulkan 1.1."""
FOLDER = Path("os/bionic")

# All that the runtime may take from bionic. Each name is in Android 9, and takes the same
# structures and constants as musl's unless os/bionic adapts it. Check both before adding one.
FUNCTIONS = {
    "libc.so": """
        __errno __libc_init __sched_cpucount _exit abort accept4 access atoi bind bsearch calloc
        chdir clearerr clock_gettime close closedir connect dirfd dup dup2 execv exit fclose fcntl
        fdopen feof ferror fflush fgets fileno fopen fork fprintf fputc fputs fread free fscanf
        fstat fstatat fsync fwrite getauxval getc getenv geteuid getgrnam getpid getpwnam
        getsockname getsockopt gmtime_r htonl htons inet_pton ioctl isatty kill listen localtime_r
        longjmp lstat madvise malloc memchr memcmp memcpy memmem memmove memrchr memset mkdir mmap64
        mprotect mremap munmap ntohl ntohs open opendir pipe2 poll posix_spawn
        posix_spawn_file_actions_adddup2 posix_spawn_file_actions_destroy
        posix_spawn_file_actions_init printf pthread_attr_destroy pthread_attr_init
        pthread_attr_setstacksize pthread_cond_broadcast pthread_cond_destroy pthread_cond_init
        pthread_cond_signal pthread_cond_timedwait pthread_cond_wait pthread_condattr_init
        pthread_condattr_setclock pthread_create pthread_join pthread_mutex_destroy
        pthread_mutex_lock pthread_mutex_unlock pthread_sigmask putc putchar puts qsort raise read
        readdir realloc realpath recv rename rewinddir sched_getaffinity sched_setaffinity
        sched_yield send setenv setgid setgroups setjmp setsockopt setuid setvbuf shutdown sigaction
        sigaddset sigdelset sigemptyset sigfillset signal snprintf socket sprintf sscanf stat
        stpcpy strcasecmp strchr strcmp strcpy strcspn strerror strftime strlen strncasecmp strncmp
        strnlen strpbrk strrchr strspn strstr strtod strtof strtol strtoll strtoul strtoull syscall
        sysconf time tolower toupper ungetc unlink unlinkat unsetenv vfprintf vsnprintf waitpid
        write
        fnmatch
    """,  # The flags of fnmatch differ, and the runtime gives none.
    "libm.so": """
        ceil ceilf cos cosf erff exp exp2 exp2f expf expm1f floor floorf fmaf fmax fmaxf fmin fminf
        fmod fmodf ilogbf ldexpf llround llroundf log log10 log10f log1pf log2f logf lround lroundf
        nextafterf pow powf remainderf rint rintf round roundf sin sinf sqrt sqrtf tanhf trunc
        truncf
    """,
    "libdl.so": "dlerror dlopen dlsym",
}
VARIABLES = ("environ", "in6addr_loopback", "stderr", "stdin", "stdout")  # all libc.so's

# Android 15 may have pages of 16 KiB.
_LINK_FLAGS = ("-nostdlib", "-rtlib=compiler-rt", "-Wl,-z,max-page-size=16384", "-Wl,-z,defs")


def loader_of(arch: str) -> str:
    return "/system/bin/linker" if arch == "armv7" else "/system/bin/linker64"


def adapt(flags: Sequence[str], objects: Sequence[Path], output: Path) -> Path:
    """Merges `objects`, compiled for musl, into one that calls bionic rightly, and returns it."""
    sources = [FOLDER / "adapters.c", FOLDER / "time32.c"]
    text = "".join((SOURCE_FOLDER / source).read_text("utf-8") for source in sources)
    wraps = [f"--wrap={name}" for name in re.findall(r"\b__wrap_(\w+)\(", text)]
    adapters = compile_objects(flags, sources, output.with_suffix(".adapters"))
    run_zig("ld.lld", "-r", *wraps, *objects, *adapters, "-o", output)
    return output


def link(flags: Sequence[str], objects: Sequence[Path], output: Path, *options: str) -> None:
    """Links a program or, with `-shared` among the `options`, a library. It writes beside it."""
    folder = output.absolute().parent
    inputs = [adapt(flags, objects, folder / "adapted.o")]
    if "-shared" not in options:
        inputs += compile_objects(flags, [FOLDER / "start.c"], folder / "start")
    inputs += (_stand_in(flags, folder / name) for name in FUNCTIONS)
    run_zig("cc", *flags, *_LINK_FLAGS, *options, *inputs, "-o", output.absolute())


def _stand_in(flags: Sequence[str], library: Path) -> Path:
    """Writes a library that has the names of Android's, and nothing behind them."""
    kinds = dict.fromkeys(FUNCTIONS[library.name].split(), "function")
    kinds |= dict.fromkeys(VARIABLES if library.name == "libc.so" else (), "object")
    source, compiled = library.with_suffix(".s"), library.with_suffix(".o")
    source.write_text("".join(f".globl {x}\n.type {x}, %{kinds[x]}\n{x}: .long 0\n" for x in kinds))
    run_zig("cc", *flags, "-w", "-c", source, "-o", compiled)
    run_zig("ld.lld", "-shared", f"-soname={library.name}", compiled, "-o", library)
    return library
