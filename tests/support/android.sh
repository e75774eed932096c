# Runs adbd and an adb server as the first process of new namespaces, until stdin closes.
# Given: $folder; $tools, which .ci/install unpacked; $loader and $libraries, theirs; $system, which
# is empty or a copy of an ARM device's /system; and $lavapipe, empty or the folder of its GPU.
# The arguments are the device's environment.
set -eu
root=$folder/root
share() { mkdir -p "$root$2" && mount --rbind "$1" "$root$2"; }

# As on Android, there is no /tmp, /dev/shm or /dev/stdin, and only /data/local/tmp is writable.
mkdir "$root" && mount -t tmpfs none "$root"
for name in /proc /sys "$tools" ${lavapipe:+"$lavapipe"}; do share "$name" "$name"; done
share "$folder/home" /data/local/tmp
mkdir "$root/dev" "$root/etc" && cp "$folder"/*.so "$root"
for name in /dev/null /dev/full /dev/urandom; do touch "$root$name" && mount --bind $name "$root$name"; done
ln -s system/bin "$root/bin"

if [ -n "$system" ]; then
    share "$system" /system
    for name in /usr /lib /lib64; do [ ! -e $name ] || share $name $name; done # for qemu
    mkdir "$root/linkerconfig" && echo dir.none=/none >"$root/linkerconfig/ld.config.txt"
    # Each user namespace has a table of its own, so the machine's is not changed.
    mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
    elf='\x7fELF\x01\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00'
    mask='\xff\xff\xff\xff\x00\xff\xff\x00\x00\x00\x00\x00\x00\x00\x00\x00\xfe\xff\xff\xff'
    for entry in 'arm \x28' 'aarch64 \xb7'; do
        printf %s ":${entry% *}:M::$elf${entry#* }\\x00:$mask:$(command -v "qemu-${entry% *}"):" \
            >/proc/sys/fs/binfmt_misc/register
    done
    if [ -n "$lavapipe" ]; then
        # bionic loads this file as a program starts, and later finds libvulkan.so by its soname.
        mkdir -p "$root/vendor/lib64"
        cp "$folder/bridge_guest.so" "$root/vendor/lib64/libnetd_client.so"
        echo /bridge_host.so >"$root/etc/ld.so.preload"
    fi
else
    # It passes for Android 8, which gets the static runtime.
    mkdir -p "$root/system/bin" "$root/lib" "$root/lib64"
    cd "$root/system/bin"
    for name in $("$tools/bin/toybox"); do ln -s "$tools/bin/toybox" "$name"; done
    ln -s "$tools/bin/mksh" sh
    rm mkfifo # SELinux forbids its use.
    touch linker64
    printf '#!/bin/sh\ncase $1 in *.sdk) echo 27 ;; *) echo Stand-in ;; esac\n' >getprop
    chmod +x getprop
    ln -s "$loader" ../../lib && ln -s "$loader" ../../lib64
    set -- "$@" LD_LIBRARY_PATH="$libraries"
fi
mount -o remount,bind,ro "$root"

# Neither program may find this computer's USB devices.
for name in /dev/bus /sys/bus/usb; do [ ! -d $name ] || mount -t tmpfs none $name; done
"$tools/bin/toybox" ifconfig lo up
env -i PATH=/system/bin ADBD_PORT=7000 "$@" "$(command -v unshare)" --root="$root" \
    "$loader" --library-path "$libraries" --preload /no_vsock.so "$tools/usr/sbin/adbd" &
env -i HOME="$folder" ADB_MDNS=0 ADB_EMU=0 \
    "$loader" --library-path "$libraries" "$tools/usr/bin/adb" nodaemon server &
# Both ports, 7000 and 5037, must be listening.
tries=0
until [ "$(cat /proc/net/tcp* | grep -cE ':(1B58|13AD) [0:]+ 0A')" -ge 2 ]; do
    [ $((tries += 1)) -lt 1200 ] && sleep 0.05 || exit 1
done
echo ready
read -r _
