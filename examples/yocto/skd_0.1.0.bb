# Put a snapshot of skdeploy in files/ beside this recipe:
#   git archive --prefix=skd-0.1.0/ -o files/skd-0.1.0.tar.gz HEAD
SUMMARY = "Runs the language and speech models that skdeploy builds"
LICENSE = "Apache-2.0"
LIC_FILES_CHKSUM = "file://LICENSE;md5=3b83ef96387f14655fc854ddc3c6bd57"

SRC_URI = "file://${BP}.tar.gz"
B = "${WORKDIR}/build"

# The Makefile takes CC, AR, OBJCOPY, CFLAGS and LDFLAGS from the environment.
EXTRA_OEMAKE = "-C ${S}/boards/runtime BUILD=${B} PREFIX=${prefix} LIBDIR=${libdir}"

do_compile() {
    oe_runmake
}

do_install() {
    oe_runmake DESTDIR=${D} install
}
