# Copy this folder to package/skd in your br2-external tree, and put skdeploy's sources at
# skdeploy/ in that tree.

SKD_VERSION = 0.1.0
SKD_SITE = $(SKD_PKGDIR)/../../skdeploy
SKD_SITE_METHOD = local
SKD_LICENSE = Apache-2.0
SKD_LICENSE_FILES = LICENSE
SKD_INSTALL_STAGING = YES

SKD_MAKE = $(TARGET_MAKE_ENV) $(MAKE) $(TARGET_CONFIGURE_OPTS) -C $(@D)/boards/runtime PREFIX=/usr
SKD_MODELS = $(call qstrip,$(BR2_PACKAGE_SKD_MODELS))

define SKD_BUILD_CMDS
	$(SKD_MAKE)
endef

define SKD_INSTALL_STAGING_CMDS
	$(SKD_MAKE) DESTDIR=$(STAGING_DIR) install
endef

# Buildroot later removes the header, the static library and skd.pc from the image.
define SKD_INSTALL_TARGET_CMDS
	$(SKD_MAKE) DESTDIR=$(TARGET_DIR) install
	$(if $(SKD_MODELS),$(TAR) --no-same-owner -xf "$(SKD_MODELS)" -C $(TARGET_DIR))
	$(if $(SKD_MODELS),$(SKD_KEEP_LICENCES))
endef

# It removes usr/share/doc too, and a model's licence must stay with the model.
SKD_KEEP_LICENCES = cp $(TARGET_DIR)/usr/share/doc/skd-*/LICENSE.* $(TARGET_DIR)/usr/share/skdeploy

$(eval $(generic-package))
