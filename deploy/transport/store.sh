# Operations on a board's folder of releases; releases.py describes the layout. Given: $root.
cd "$root" || exit

size_of() { set -- $(ls -ln "$1" 2>/dev/null); echo "${5:-0}"; }

has_hash() {
    sum=$(sha256sum <"$1") || exit
    [ "${sum%% *}" = "$2" ]
}

# A good file and its marker get one fixed time. Any later write then shows without hashing,
# even on a board whose clock is wrong.
backdate() { touch -t 200001010000 "$@" 2>/dev/null || true; }
is_unchanged() { [ -e "$1.skdeploy" ] && ! [ "$1" -nt "$1.skdeploy" ] && ! [ "$1" -ot "$1.skdeploy" ]; }

# inspect PATH HASH SIZE quick|full: the file's state, and the bytes of an unfinished upload.
inspect() {
    if ! [ -f "$1" ]; then state=missing
    elif [ "$(size_of "$1")" != "$3" ]; then state=truncated
    elif [ "$4" = quick ] && is_unchanged "$1"; then echo "ok 0"; return
    elif has_hash "$1" "$2"; then backdate "$1" "$1.skdeploy"; echo "ok 0"; return
    else state=damaged; touch "$1" 2>/dev/null
    fi
    echo "$state $(size_of "$1.part")"
}

# The marker is made first, so that even a partial upload is known to be ours.
prepare() { mkdir -p "${1%/*}" && touch "$1.skdeploy" && backdate "$1.skdeploy"; }

# put PATH TEXT: upload a small file within a command. BusyBox's printf would not say why it fails.
put() { printf %s "$2" | cat >"$1.part" || { rm -f "$1.part"; exit 1; }; }

# A board may have no sync, and some file systems cannot flush a folder. Other failures lose data.
flush() {
    type sync >/dev/null 2>&1 || return 0
    said=$(LC_ALL=C sync "$@" 2>&1) && return
    case $said in *"Invalid argument"* | *"ot supported"*) return 0 ;; esac
    printf 'its storage could not save %s: %s\n' "${1##*/}" "$said" >&2
    return 1
}

# commit PATH HASH MODE: rename an upload, unless the link cut it short or changed it.
commit() {
    if has_hash "$1.part" "$2"; then
        chmod "$3" "$1.part" 2>/dev/null
        backdate "$1.part"
        flush "$1.part" || { rm -f "$1.part"; exit 1; }
        mv -f "$1.part" "$1" || exit
        case $1 in ./*) flush . || exit ;; esac
        echo ok
    else
        rm -f "$1.part"
    fi
}

# Saves the names of the stored files, those too that a failed push renamed.
flush_folders() {
    set --
    for marker in files/*/*.skdeploy; do [ -e "$marker" ] && set -- "$@" "${marker%/*}"; done
    [ $# = 0 ] || flush files "$@" || exit
}

# install_program PATH HASH NAME: keep a copy of a stored program as NAME, unless NAME is not ours.
install_program() {
    if [ -e "$3" ] || [ -L "$3" ]; then
        [ -e "$3.skdeploy" ] || { echo foreign; return; }
        if [ -x "$3" ] && has_hash "$3" "$2"; then return; fi
    fi
    touch "$3.skdeploy" && cat "$1" >"$3.part" || { rm -f "$3.part"; exit 1; }
    copied=$(commit "./$3" "$2" 755) || exit
    [ -n "$copied" ] || { echo "$3 was damaged as it was copied" >&2; exit 1; }
}

stored() { for marker in files/*/*.skdeploy; do printf '%s\n' "${marker%.skdeploy}"; done; }

discard() {
    # The marker goes last, so that a later push finds what this one leaves.
    rm -f "$1" "$1.part" && rm -f "$1.skdeploy" || exit
    rmdir "${1%/*}" 2>/dev/null || true
}

# claim NAME: hold NAME until this connection's guard ends. Given: $scratch.
claim() { printf '%s\n' "$PWD/claims/$1" >>"$scratch/claims" && touch "claims/$1" || exit; }

# The claims whose guard still runs. A power cut leaves stale ones, which are removed here.
live_claims() {
    for path in claims/*.*.*.skdeploy; do
        name=${path#claims/}
        rest=${name#*.}
        if grep -q "${rest%%.*}" "/proc/${name%%.*}/cmdline" 2>/dev/null; then
            echo "$name"
        else
            rm -f "$path"
        fi
    done
}
