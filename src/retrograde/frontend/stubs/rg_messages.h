// Strings, exceptions and streams, as far as a host function's messages need them.
#pragma once
#pragma clang system_header

namespace std {
class string {
 public:
  string(const char* text = "") : text_(text) {}
  const char* c_str() const { return text_; }
  size_t size() const {
    size_t size = 0;
    while (text_[size]) ++size;
    return size;
  }
  string& operator+=(const string& other) {
    const size_t own = size(), added = other.size();
    char* const joined = (char*)malloc(own + added + 1);
    __rg_copy(joined, text_, own), __rg_copy(joined + own, other.text_, added);
    return text_ = joined, *this;
  }

 private:
  const char* text_;
};
inline string operator+(string a, const string& b) { return a += b; }
inline string __rg_digits(unsigned long long number, int least = 1) {
  char* text = (char*)malloc(24) + 23;
  for (; number || least > 0; number /= 10, --least) *--text = '0' + number % 10;
  return text;
}
template <class T> __rg_promoted<string, T> to_string(T number) {
  const string sign = signbit(number) ? (const char*)"-" : "";
  if constexpr (__is_integral(T)) {
    return sign + __rg_digits(number < 0 ? 0ull - number : number);
  } else {
    if (!isfinite(number)) return sign + (isnan(number) ? "nan" : "inf");
    const double size = fabs(double(number)), millionths = rint(1e6 * (size - trunc(size)));
    return sign + __rg_digits(trunc(size) + (millionths == 1e6)) + "." + __rg_digits(fmod(millionths, 1e6), 6);
  }
}

struct exception { const char* what() const; };
#define RG_ERROR(name) struct name : exception { explicit name(const string&); };
RG_ERROR(runtime_error) RG_ERROR(logic_error) RG_ERROR(invalid_argument) RG_ERROR(out_of_range)
#undef RG_ERROR
struct bad_alloc : exception {};

// A manipulator holds to the end of its statement.
struct __rg_precision { int digits; };
struct __rg_notation { char letter; };
struct ostream {
  bool is_for_errors;
  int digits = 6;
  char notation = 'g';

  template <class... Values> ostream print(const char* format, Values... values) const {
    return fprintf(is_for_errors ? (FILE*)stderr : stdout, format, values...), *this;
  }
#define RG_PRINT(type, format) ostream operator<<(type value) const { return print(format, value); }
  RG_PRINT(const char*, "%s") RG_PRINT(char, "%c") RG_PRINT(int, "%d") RG_PRINT(unsigned, "%u")
  RG_PRINT(long, "%ld") RG_PRINT(unsigned long, "%lu") RG_PRINT(long long, "%lld") RG_PRINT(unsigned long long, "%llu")
#undef RG_PRINT
  ostream operator<<(double value) const {
    const char format[] = {'%', '.', '*', notation, 0};
    return print(format, digits, value);
  }
  ostream operator<<(const string& text) const { return *this << text.c_str(); }
  ostream operator<<(__rg_precision chosen) const { return {is_for_errors, chosen.digits, notation}; }
  ostream operator<<(__rg_notation chosen) const { return {is_for_errors, digits, chosen.letter}; }
};
constexpr ostream cout{false}, cerr{true}, clog{true};
constexpr char endl[] = "\n", flush[] = "";
constexpr __rg_notation fixed{'f'}, scientific{'e'};
inline const char* setw(int) { return ""; }  // columns are not padded
inline __rg_precision setprecision(int digits) { return {digits}; }

class ostringstream {
 public:
  ostringstream& operator<<(const string& text) { return text_ += text, *this; }
  ostringstream& operator<<(char letter) {
    const char text[] = {letter, 0};
    return *this << string(text);
  }
  template <class T> __rg_promoted<ostringstream&, T> operator<<(T number) { return *this << to_string(number); }
  string str() const { return text_; }

 private:
  string text_;
};
using stringstream = ostringstream;
}
