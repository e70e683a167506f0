# The first process of a node. It has new mount, UTS, IPC, PID and cgroup namespaces, and makes
# every path that a kubelet or containerd writes to the node's own before it starts them.
#
# Usage: sh node.sh NAME ADDRESSES "HIERARCHY..." IMAGE...; in the node's directory.
set -eu
name=$1 addresses=$2 hierarchies=$3
shift 3
[ $$ = 1 ] || { echo "not in a PID namespace of its own" >&2; exit 1; }
hostname "$name"

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t bpf bpf /sys/fs/bpf
mount -t tmpfs tmpfs /run

mount_cgroup() {
    mkdir -p "$1"
    mount -t "$2" -o "$3" cgroup "$1"
    [ "$(stat -c %i "$1")" != 1 ] || { echo "$1 is the machine's root cgroup" >&2; exit 1; }
}
if [ -n "$hierarchies" ]; then
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for hierarchy in $hierarchies; do
        case $hierarchy in
        name=*) mount_cgroup "/sys/fs/cgroup/${hierarchy#name=}" cgroup "none,$hierarchy" ;;
        *) mount_cgroup "/sys/fs/cgroup/$hierarchy" cgroup "$hierarchy" ;;
        esac
    done
    if grep -q '^0::' /proc/self/cgroup; then mount_cgroup /sys/fs/cgroup/unified cgroup2 rw; fi
else
    mount_cgroup /sys/fs/cgroup cgroup2 rw
    # Only a cgroup without processes can hand its controllers down.
    mkdir /sys/fs/cgroup/init
    echo 0 >/sys/fs/cgroup/init/cgroup.procs
    sed 's/[a-z_]\+/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
fi

for path in /etc /opt /usr/libexec; do
    mkdir -p "upper$path" "work$path"
    mount -t overlay -o "lowerdir=$path,upperdir=$PWD/upper$path,workdir=$PWD/work$path" overlay "$path"
done
for path in /var/lib /var/log /etc/cni /opt/cni; do
    mkdir -p "root$path" "$path"
    mount --bind "root$path" "$path"
done
rm -f /etc/resolv.conf /etc/machine-id
: >/etc/resolv.conf
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id

# The kubelet writes these settings, which are the whole machine's. It gets plain files instead.
mkdir -p sysctl
for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    [ -e "/proc/sys/$setting" ] || continue
    cat "/proc/sys/$setting" >"sysctl/${setting##*/}"
    mount --bind "sysctl/${setting##*/}" "/proc/sys/$setting"
done

# Pods' namespaces reach the agent's container by mount propagation.
mount --make-rshared /

containerd --config containerd.toml >containerd.log 2>&1 &
until ctr version >/dev/null 2>&1; do kill -0 $!; sleep 0.2; done
for image; do ctr --namespace k8s.io images import "$image"; done
kubelet --config kubelet.json --kubeconfig kubeconfig --node-ip "$addresses" &
wait $!
