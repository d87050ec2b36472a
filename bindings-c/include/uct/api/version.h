// The version of the calls in uct.h. MIT OR Apache-2.0.
//
// They are a small part of UCX 1.22's, hence 0.22. That also has Open MPI 4 and 5 leave out their uct BTL.

#ifndef UCT_VERSION_H_
#define UCT_VERSION_H_

#define UCT_VERNO_MAJOR 0
#define UCT_VERNO_MINOR 22

#define UCT_MAJOR_BIT 24
#define UCT_MINOR_BIT 16
#define UCT_VERSION(major, minor) ((major) << UCT_MAJOR_BIT | (minor) << UCT_MINOR_BIT)
#define UCT_API UCT_VERSION(UCT_VERNO_MAJOR, UCT_VERNO_MINOR)

#endif
