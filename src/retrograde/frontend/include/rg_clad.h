// What a custom pushforward returns, for a file that does not define it.
#pragma once
#pragma clang system_header

namespace clad {
template <class T, class U> struct ValueAndPushforward {
  T value;
  U pushforward;
};
}
namespace retrograde { using clad::ValueAndPushforward; }
