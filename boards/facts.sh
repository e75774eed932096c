# Prints what facts.py parses. It needs sh and the smallest BusyBox: `od` there has no -t, -A or
# -N, and `head` no -c. The caller sets $folder.
exec 2>/dev/null
section() { printf '\n@skdeploy %s\n' "$*"; }

# libraries ARCH LOADER TRIPLET. The loader runs libc, which prints its version.
libraries() {
  section libraries "$1"
  [ -e "$2" ] || return 0
  for place in "/lib/$3" "/usr/lib/$3" /lib64 /usr/lib64 /lib /usr/lib; do
    [ -e "$place/libc.so.6" ] && "$2" "$place/libc.so.6" | head -n 1
    [ -e "$place/libstdc++.so.6" ] && echo "$place/libstdc++.so.6"
  done
}

section uname; uname -srm
section model; tr -d '\000' </proc/device-tree/model
section compatible; tr '\000' ' ' </proc/device-tree/compatible
section elf; od -v -b /proc/self/exe | head -n 2
section auxv; od -v -b /proc/self/auxv
section cpuinfo; grep -E '^(processor|model name|flags|Features|CPU part)' /proc/cpuinfo
section allowed; grep Cpus_allowed_list /proc/self/status
section capacity; grep . /dev/null /sys/devices/system/cpu/cpu[0-9]*/cpu_capacity
section frequency; grep . /dev/null /sys/devices/system/cpu/cpu[0-9]*/cpufreq/cpuinfo_max_freq
section meminfo; grep ^Mem /proc/meminfo
libraries x86_64 /lib64/ld-linux-x86-64.so.2 x86_64-linux-gnu
libraries aarch64 /lib/ld-linux-aarch64.so.1 aarch64-linux-gnu
libraries armv7 /lib/ld-linux-armhf.so.3 arm-linux-gnueabihf
section musl; for loader in /lib/ld-musl-*; do [ -e "$loader" ] && echo "$loader"; done
section android
if [ -e /system/bin/linker ] || [ -e /system/bin/linker64 ]; then
  echo "level $(getprop ro.build.version.sdk)"
  getprop ro.product.model
fi
section gpu
for node in /dev/mali[0-9]* /dev/dri/renderD*; do
  if [ -r "$node" ] && [ -w "$node" ]; then echo "y $node"; elif [ -e "$node" ]; then echo "n $node"; fi
done
section vulkan
for loader in /usr/lib*/libvulkan.so.1 /usr/lib/*/libvulkan.so.1 /system/lib*/libvulkan.so; do
  [ -e "$loader" ] && echo "$loader"
done
section runner; command -v iree-run-module
section missing
for name in cat chmod grep ls mv sha256sum sleep touch; do type $name >/dev/null || echo $name; done

case $folder in
  "~" | "~/"*) folder=$HOME${folder#"~"} ;;
  /*) ;;
  *) folder=$PWD/$folder ;;
esac
while [ ! -d "$folder/" ]; do folder=${folder%/*}; done
section folder; (cd "$folder/" && pwd -P) || printf '%s\n' "$folder"
section writable; [ -w "$folder/" ] && echo y
section df; df -Pk "$folder/" || df -k "$folder/"
section mounts; cat /proc/mounts
section end
