# Builds skd and libskd with any C11 compiler:
#
#   make CC=aarch64-linux-gnu-gcc BUILD=/tmp/skd
#   make install BUILD=/tmp/skd PREFIX=/usr DESTDIR=rootfs

BUILD ?= build
PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
OBJCOPY ?= $(shell $(CC) -print-prog-name=objcopy)
CFLAGS ?= -O2

VERSION = 0.1.0
SONAME = libskd.so.1
NEEDED_FLAGS = -std=c11 -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 -Wall -Wextra -pthread -I. \
	-fPIC -fvisibility=hidden
LIBS = -pthread -ldl -lm

HEADERS = $(wildcard *.h */*.h */*/*.h)
# os/bionic is only for the build that skdeploy makes without Android's own headers.
SOURCES = $(sort $(filter-out os/bionic/%,$(wildcard *.c */*.c */*/*.c)))
PROGRAM = $(patsubst %.c,$(BUILD)/%.o,$(filter program/%,$(SOURCES)))
LIBRARY = $(patsubst %.c,$(BUILD)/%.o,$(filter-out program/%,$(SOURCES)))

all: $(BUILD)/skd $(BUILD)/libskd.a $(BUILD)/$(SONAME)

$(BUILD)/%.o: %.c $(HEADERS)
	@mkdir -p $(@D)
	$(CC) $(NEEDED_FLAGS) $(CPPFLAGS) $(CFLAGS) -c $< -o $@

$(BUILD)/skd: $(PROGRAM) $(LIBRARY)
	$(CC) $(CFLAGS) $(LDFLAGS) $^ $(LIBS) -o $@

$(BUILD)/$(SONAME): $(LIBRARY)
	$(CC) $(CFLAGS) $(LDFLAGS) -shared -Wl,-soname,$(SONAME) $^ $(LIBS) -o $@

# One object whose inner names are local, so that they cannot clash with a program's.
$(BUILD)/libskd.a: $(LIBRARY)
	$(CC) -r -nostdlib $^ -o $(BUILD)/libskd.o
	$(OBJCOPY) --localize-hidden $(BUILD)/libskd.o
	rm -f $@
	$(AR) rcsD $@ $(BUILD)/libskd.o

install: all
	mkdir -p "$(DESTDIR)$(PREFIX)/bin" "$(DESTDIR)$(PREFIX)/include" "$(DESTDIR)$(LIBDIR)/pkgconfig"
	install -m 755 $(BUILD)/skd "$(DESTDIR)$(PREFIX)/bin"
	install -m 644 include/skd.h "$(DESTDIR)$(PREFIX)/include"
	install -m 644 $(BUILD)/libskd.a $(BUILD)/$(SONAME) "$(DESTDIR)$(LIBDIR)"
	ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/libskd.so"
	printf '%s\n' 'Name: skd' 'Description: Runs skdeploy bundles' 'Version: $(VERSION)' \
		'Cflags: -I$(PREFIX)/include' 'Libs: -L$(LIBDIR) -lskd' 'Libs.private: $(LIBS)' \
		>"$(DESTDIR)$(LIBDIR)/pkgconfig/skd.pc"

.PHONY: all install
