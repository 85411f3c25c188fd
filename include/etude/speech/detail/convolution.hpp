// The convolution of two long signals, with the same bits on any thread.
//
// LibTorch's transforms do not serve here. MKL rounds a long transform by the number of its threads, and that number
// differs between layouts.
#pragma once

#include <algorithm>
#include <bit>
#include <complex>
#include <cstddef>
#include <numbers>
#include <vector>

namespace etude::detail {

/// The Fourier transform of a length that is a power of two, in place. A spectrum is in bit-reversed order, which does
/// not matter to a product of spectra.
class FourierTransform {
 public:
  using Complex = std::complex<double>;

  explicit FourierTransform(std::size_t size) : roots_(size) {
    const std::size_t half = size / 2;
    for (std::size_t k = 0; k < half; ++k) {
      roots_[half + k] = std::polar(1.0, -std::numbers::pi * static_cast<double>(k) / static_cast<double>(half));
    }
    for (std::size_t k = half; k > 1; --k) {
      roots_[k - 1] = roots_[2 * (k - 1)];
    }
  }

  /// Complex's own product also looks for infinities, which takes longer than the product.
  static Complex times(const Complex& a, const Complex& b) {
    return {(a.real() * b.real()) - (a.imag() * b.imag()), (a.real() * b.imag()) + (a.imag() * b.real())};
  }

  void forward(Complex* values, std::size_t size) const {
    const std::size_t half = size / 2;
    for (std::size_t k = 0; k < half; ++k) {
      const Complex difference = values[k] - values[half + k];
      values[k] += values[half + k];
      values[half + k] = times(difference, roots_[half + k]);
    }
    if (half > 1) {
      forward(values, half);
      forward(values + half, half);
    }
  }

  /// Undoes `forward`, but for a factor of `size`.
  void inverse(Complex* values, std::size_t size) const {
    const std::size_t half = size / 2;
    if (half > 1) {
      inverse(values, half);
      inverse(values + half, half);
    }
    for (std::size_t k = 0; k < half; ++k) {
      const Complex turned = times(values[half + k], std::conj(roots_[half + k]));
      values[half + k] = values[k] - turned;
      values[k] += turned;
    }
  }

 private:
  /// The roots of unity for a length of 2n are at the places from n to 2n - 1.
  std::vector<Complex> roots_;
};

/// As many values of the full convolution as `signal` has, from the place `first`, which must be within the kernel.
inline std::vector<float> convolve(const std::vector<float>& signal, const std::vector<float>& kernel,
                                   std::size_t first) {
  // The kernel is real, so the signal's two halves go through one transform, as its real and its imaginary part.
  const std::size_t half = (signal.size() + 1) / 2;
  const std::size_t reach = half + kernel.size();
  const std::size_t size = std::bit_ceil(reach);
  std::vector<FourierTransform::Complex> halves(size);
  std::vector<FourierTransform::Complex> filter(size);
  for (std::size_t i = 0; i < half; ++i) {
    halves[i] = {signal[i], half + i < signal.size() ? signal[half + i] : 0};
  }
  std::ranges::copy(kernel, filter.begin());

  const FourierTransform transform(size);
  transform.forward(halves.data(), size);
  transform.forward(filter.data(), size);
  std::ranges::transform(halves, filter, halves.begin(), FourierTransform::times);
  transform.inverse(halves.data(), size);

  std::vector<float> result(signal.size());
  for (std::size_t i = 0; i < result.size(); ++i) {
    const std::size_t place = first + i;
    const double sum = (place < reach ? halves[place].real() : 0) + (place >= half ? halves[place - half].imag() : 0);
    result[i] = static_cast<float>(sum / static_cast<double>(size));
  }
  return result;
}

}  // namespace etude::detail
