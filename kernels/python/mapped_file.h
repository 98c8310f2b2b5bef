// The system calls behind runners/cpu/mapped_file.py, which says what they are for.
#pragma once

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <new>

namespace paceline {

#if defined(__linux__)

// From now on, whoever opens the file to write waits, and `thread` gets SIGURG.
inline bool take_lease(int descriptor, int thread) {
  const f_owner_ex owner{F_OWNER_TID, thread};
  return fcntl(descriptor, F_SETOWN_EX, &owner) == 0 && fcntl(descriptor, F_SETSIG, SIGURG) == 0 &&
         fcntl(descriptor, F_SETLEASE, F_RDLCK) == 0;
}

// False once a writer is waiting. Every step asks, and Python's fcntl would give up the GIL.
inline bool holds_lease(int descriptor) { return fcntl(descriptor, F_GETLEASE) == F_RDLCK; }

inline void release_lease(int descriptor) { fcntl(descriptor, F_SETLEASE, F_UNLCK); }

#else

inline bool take_lease(int, int) { return false; }
inline bool holds_lease(int) { return false; }
inline void release_lease(int) {}

#endif

// Puts private memory in the place of a file's mapping, so that pointers into it stay valid, and
// reads the file into that. Returns false if the file is too short or cannot be read.
inline bool replace_with_copy(uint8_t* mapping, size_t bytes, int descriptor) {
  const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
  if (mmap(mapping, bytes, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) {
    throw std::bad_alloc();
  }
#if defined(__linux__)
  madvise(mapping, bytes, MADV_HUGEPAGE);
#endif
  constexpr size_t kReadBytes = 1 << 30;  // macOS refuses a read of 2 GiB or more
  for (size_t done = 0; done < bytes;) {
    const size_t wanted = bytes - done < kReadBytes ? bytes - done : kReadBytes;
    const ssize_t got = pread(descriptor, mapping + done, wanted, done);
    if (got <= 0) return false;
    done += got;
  }
  return true;
}

}  // namespace paceline
