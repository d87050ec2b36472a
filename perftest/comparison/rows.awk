# Loaded before each report: holds the typical values by contender, test and key, all in their order.
{
    if (!($2 in keys)) test[++tests] = $2
    if (!(($2, $3) in seen)) key[$2, ++keys[$2]] = $3
    seen[$2, $3]
    typical[$1, $2, $3] = $4
}

function size_text(bytes) {
    return bytes % 1048576 == 0 ? bytes / 1048576 "M" : bytes % 1024 == 0 ? bytes / 1024 "K" : bytes
}

function is_latency(name) { return name ~ /_lat$|ping_pong|all_reduce/ }

# What a table or a curve shows: microseconds for a latency, and else MiB/s.
function shown(contender, name, bytes) {
    return is_latency(name) ? typical[contender, name, bytes] / 1000 : bytes / 1048576 * 1e9 / typical[contender, name, bytes]
}

END {
    if (NR == 0) {
        print "compare: nothing was measured" >"/dev/stderr"
        exit 1
    }
}
