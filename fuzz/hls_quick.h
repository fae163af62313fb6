/* An hls::stream without the C++ library, whose headers take most of the time of a small build. */
#include <stdlib.h>

namespace hls {
template <typename T> class stream {
  public:
    explicit stream(const char * = "") {}
    ~stream()
    {
        if (!empty()) abort();
        free(beats);
    }
    bool empty() const { return taken == given; }
    void write(const T &beat)
    {
        beats = static_cast<T *>(realloc(beats, sizeof beat * (given + 1)));
        beats[given++] = beat;
    }
    T read()
    {
        if (empty()) abort();
        return beats[taken++];
    }

  private:
    T *beats = nullptr;
    size_t taken = 0, given = 0;
};
} // namespace hls
