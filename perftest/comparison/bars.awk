# An SVG with a bar for each pattern through MPI: rucx's speed-up over UCX, on a logarithmic axis from 1/4 to 16.
function across(times) { return one + octave * log(times < 0.25 ? 0.25 : times > 16 ? 16 : times) / log(2) }

END {
    one = 350; octave = 60; top = 56; pitch = 16; width = 640
    for (t = 1; t <= tests; t++) rows += keys[test[t]]
    bottom = top + rows * pitch
    printf "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' viewBox='0 0 %d %d'", width, bottom + 10, width, bottom + 10
    printf " font-family='sans-serif' font-size='12'>\n<rect width='100%%' height='100%%' fill='white'/>\n"
    printf "<text x='%d' y='24' text-anchor='middle' font-size='14' font-weight='bold'>", width / 2
    printf "Speed-up of rucx over %s, through Open MPI</text>\n", ucx
    for (times = 0.25; times <= 16; times *= 2) {
        printf "<path d='M%.1f %dV%d' stroke='#d0d0d0' stroke-width='0.7'/>\n", across(times), top, bottom
        printf "<text x='%.1f' y='%d' text-anchor='middle'>%g</text>\n", across(times), top - 6, times
    }
    y = top
    for (t = 1; t <= tests; t++) {
        for (k = 1; k <= keys[test[t]]; k++) {
            split(key[test[t], k], part, "/")
            times = typical["over_ucx", test[t], key[test[t], k]] + 0
            printf "<text x='10' y='%d'>%s %s %s</text>\n", y + 12, test[t], part[1], size_text(part[2])
            printf "<path d='M%d %dH%.1f' stroke='%s' stroke-width='11'/>\n", one, y + 8, across(times), times < 1 ? "#d0701a" : "#1f5fa8"
            printf "<text x='%.1f' y='%d'>%.2f</text>\n", (times < 1 ? one : across(times)) + 5, y + 12, times
            y += pitch
        }
    }
    print "</svg>"
}
