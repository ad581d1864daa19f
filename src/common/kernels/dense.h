// Copies between features and a dense tensor. They move bits, so only a type's size matters.
#pragma once

#include "common/dense.h"
#include "common/kernels/vectors.h"

namespace sparseconv {
namespace {

struct Places {
  Sites sites;
  int samples, channels;
  int64_t shape[kMaxWidth - 1], origin[kMaxWidth - 1], stride[kMaxWidth - 1];
  int64_t volume = 1, cell_step, channel_step;

  Places(Sites sites, const DenseLayout& layout, int channels)
      : sites(sites), samples(layout.samples), channels(channels) {
    for (int i = 0; i < sites.width - 1; ++i) {
      shape[i] = layout.shape.at(i), origin[i] = layout.origin.at(i);
      stride[i] = layout.stride.at(i), volume *= shape[i];
    }
    cell_step = layout.channels_last ? channels : 1;
    channel_step = layout.channels_last ? 1 : volume;
  }

  // The element of a row's first channel, or -1.
  SC_DEVICE int64_t of(int64_t row) const {
    const int32_t* site = sites.coords + row * sites.width;
    bool inside = 0 <= site[0] && site[0] < samples;
    int64_t cell = 0;
    for (int i = 0; i < kMaxWidth - 1; ++i) {
      if (i >= sites.width - 1) break;
      const int64_t from_origin = site[i + 1] - origin[i];
      const int64_t index = stride[i] == 1 ? from_origin : from_origin / stride[i];
      inside &= 0 <= from_origin && index < shape[i];
      cell = inside ? cell * shape[i] + index : 0;
    }
    return inside ? site[0] * volume * channels + cell * cell_step : -1;
  }
};

// Each call moves a `run` of one row's channels.
template <class T, bool ToDense>
struct CopyDense {
  Places places;
  T *feats, *dense;
  int run;

  SC_DEVICE void operator()(int64_t row, int step) const {
    const int64_t place = places.of(row);
    const int begin = step * run, left = places.channels - begin;
    T* own = feats + row * places.channels;
    for (int col = begin; col < begin + (left < run ? left : run); ++col) {
      if (!ToDense) own[col] = place < 0 ? T(0) : dense[place + col * places.channel_step];
      if (ToDense && place >= 0) dense[place + col * places.channel_step] = own[col];
    }
  }
};

template <bool ToDense>
void copy_dense(Matrix feats, const Places& places, Floats dense, const Context& context) {
  if (!feats.cols) return;
  const int run = kOnHost ? feats.cols : kVectorWidth;
  const auto copy = [&](auto bits) {
    using T = decltype(bits);
    for_elements(feats.used(), ceil_div(feats.cols, run), context,
                 CopyDense<T, ToDense>{places, static_cast<T*>(feats.data),
                                       static_cast<T*>(dense.data), run});
  };
  const int size = size_of(feats.dtype);
  size == 2 ? copy(uint16_t()) : size == 4 ? copy(uint32_t()) : copy(uint64_t());
}

}  // namespace

void to_dense(Matrix feats, Sites sites, const DenseLayout& layout, Floats dense, Stream stream) {
  const Context context(stream, {}, nullptr);
  const Places places(sites, layout, feats.cols);
  clear_bytes(dense.data, places.volume * places.samples * feats.cols * size_of(feats.dtype),
              context);
  copy_dense<true>(feats, places, dense, context);
}

void from_dense(Floats dense, Sites sites, const DenseLayout& layout, Matrix feats, Stream stream) {
  copy_dense<false>(feats, Places(sites, layout, feats.cols), dense, Context(stream, {}, nullptr));
}

}  // namespace sparseconv
