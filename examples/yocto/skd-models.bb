# Put the models in files/ beside this recipe:
#   skdeploy pack --format tar --only models -o files/models.tar
SUMMARY = "Models for skd"
# Set both to your model's licence.
LICENSE = "Apache-2.0"
LIC_FILES_CHKSUM = "file://${COMMON_LICENSE_DIR}/Apache-2.0;md5=89aea4e17d99a7cacdbeed46a0096b10"

SRC_URI = "file://models.tar;subdir=${BP}"

# A model holds kernels for one CPU.
PACKAGE_ARCH = "${MACHINE_ARCH}"
INHIBIT_DEFAULT_DEPS = "1"
RDEPENDS:${PN} = "skd"
FILES:${PN} = "${datadir}/skdeploy"

do_configure[noexec] = "1"
do_compile[noexec] = "1"

# The licences go beside the models, because most images leave out documentation.
do_install() {
    install -d ${D}${datadir}
    cp -R --no-preserve=ownership ${S}/usr/share/skdeploy ${D}${datadir}
    install -m 644 ${S}/usr/share/doc/*/LICENSE.* ${D}${datadir}/skdeploy
}
