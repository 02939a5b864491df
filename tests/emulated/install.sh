#!/bin/sh
# Unpacks QEMU and a Python for the other architecture into a folder. It needs Debian's apt, but not root.
# Usage: install.sh FOLDER PIP
set -eu
folder=$(realpath -m "$1")
pip=$2
case $(uname -m) in
x86_64) debian=arm64 machine=aarch64 ;;
*) debian=amd64 machine=x86_64 ;;
esac

unpack() { # ARCHITECTURE PACKAGE...
    apt="$folder/apt/$1"
    mkdir -p "$apt/lists/partial" "$apt/archives/partial"
    : >"$apt/status"
    options="-qq -o APT::Architecture=$1 -o APT::Architectures=$1 -o Dir::State=$apt -o Dir::State::status=$apt/status
        -o Dir::Cache=$apt -o Debug::NoLocking=1 -o APT::Sandbox::User=$(id -un)"
    shift
    apt-get $options update
    apt-get $options install --yes --download-only --no-install-recommends "$@"
    for package in "$apt"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
}

rm -rf "$folder"
root="$folder/host" && unpack "$(dpkg --print-architecture)" qemu-user-static
root="$folder/guest" && unpack "$debian" python3 libstdc++6
# The loader's link is absolute, so it would point outside the folder.
[ "$machine" = aarch64 ] || ln -sf "$root"/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 "$root/lib64/"

version=$(basename "$(readlink "$root/usr/bin/python3")")
"$pip" install --quiet --target "$folder/packages" --only-binary :all: --python-version "${version#python}" \
    --platform "manylinux_2_28_$machine" --platform "manylinux2014_$machine" numpy llvmlite ml_dtypes hypothesis
rm -rf "$folder/apt"

cat >"$folder/python" <<END
#!/bin/sh
PYTHONHOME="$root/usr" PYTHONPATH="$folder/packages:\$PYTHONPATH" \\
    exec "$folder/host/usr/bin/qemu-$machine-static" -cpu max -L "$root" "$root/usr/bin/python3" "\$@"
END
chmod +x "$folder/python"
